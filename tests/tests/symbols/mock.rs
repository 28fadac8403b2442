//! A debuginfod server on loopback that behaves as a test tells it to.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::Result;

pub struct Mock {
    pub url: String,
    /// The lines of each request.
    requests: Arc<Mutex<Vec<Vec<String>>>>,
}

impl Mock {
    /// `answer` gets the build id of each request.
    pub fn start(answer: impl Fn(&str, &mut TcpStream) + Send + Sync + 'static) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mock = Self { url: format!("http://{}", listener.local_addr()?), requests: Arc::default() };
        let (requests, answer) = (mock.requests.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let id = build_id(&head);
                requests.lock().unwrap().push(head);
                let answer = answer.clone();
                std::thread::spawn(move || answer(&id, &mut stream));
            }
        });
        Ok(mock)
    }

    /// Has these files, by build id.
    pub fn serving(files: Vec<(String, Vec<u8>)>) -> Result<Self> {
        Self::start(move |asked, stream| match files.iter().find(|(id, _)| id == asked) {
            Some((_, file)) => reply(stream, 200, file.len(), file),
            None => reply(stream, 404, 0, &[]),
        })
    }

    /// Says nothing until the client has gone.
    pub fn silent() -> Result<Self> {
        Self::start(|_, stream| _ = std::io::copy(stream, &mut std::io::sink()))
    }

    pub fn asked(&self) -> Vec<String> {
        self.requests.lock().unwrap().iter().map(|head| build_id(head)).collect()
    }

    pub fn was_sent(&self, header: &str) -> bool {
        self.requests.lock().unwrap().iter().flatten().any(|line| line == header)
    }
}

fn build_id(head: &[String]) -> String {
    head.first().and_then(|line| line.split('/').nth(2)).unwrap_or_default().to_owned()
}

pub fn reply(stream: &mut TcpStream, status: u16, length: usize, body: &[u8]) {
    let head = format!("HTTP/1.1 {status} Mock\r\nContent-Length: {length}\r\n\r\n");
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}

/// A URL that refuses connections. Its port is that of an outgoing connection, which keeps others off it.
pub fn absent() -> Result<(String, impl Sized)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let holder = TcpStream::connect(listener.local_addr()?)?;
    Ok((format!("http://{}", holder.local_addr()?), (listener, holder)))
}
