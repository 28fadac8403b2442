//! Echoes lines on a loopback port, which it prints, and keeps 10,000 bytes for each. A connection also keeps the lines
//! that start with `keep`, for as long as it is open.

use std::sync::Mutex;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

static SESSIONS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn remember_session() {
    let session = String::with_capacity(10_000);
    SESSIONS.lock().unwrap().push(session);
}

async fn serve(mut client: TcpStream) -> std::io::Result<()> {
    let (requests, mut replies) = client.split();
    let mut lines = BufReader::new(requests).lines();
    let mut transcript = Vec::new();
    while let Some(line) = lines.next_line().await? {
        tokio::spawn(async { remember_session() }).await?;
        replies.write_all(format!("{line}\n").as_bytes()).await?;
        transcript.extend(line.starts_with("keep").then(|| line.as_bytes().to_vec()));
    }
    Ok(())
}

fn main() -> std::io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_io().build()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        println!("{}", listener.local_addr()?);
        loop {
            tokio::spawn(serve(listener.accept().await?.0));
        }
    })
}
