//! One HTTP request, on a thread of its own, so that whoever waits for it can walk away.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Uri;
use ureq::http::header::AUTHORIZATION;
use ureq::tls::{RootCerts, TlsConfig};

/// A host that a firewall hides is not worth the wait that a busy server is.
const LONGEST_CONNECT: Duration = Duration::from_secs(10);
const CHUNK: usize = 64 << 10;

pub enum Event {
    /// The file is coming, perhaps with its size.
    Started(Option<u64>),
    Data(Vec<u8>),
    Done,
    Failed(ureq::Error),
}

/// Its own limit on silence only ends the threads of requests that nobody waits for any more.
pub fn agent(timeout: Option<Duration>) -> Agent {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far sooner than aws-lc")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("heaptrace/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(timeout.map(|_| LONGEST_CONNECT))
        .timeout_per_read(timeout.map(|timeout| timeout * 2))
        // A connection that the server has closed meanwhile would pass for its failure.
        .max_idle_connections(0)
        .build()
        .into()
}

/// Dropping the receiver ends the request.
pub fn start(agent: Agent, url: String) -> io::Result<Receiver<Event>> {
    let (events, receiver) = sync_channel(4);
    std::thread::Builder::new().name("debuginfod".into()).spawn(move || {
        let _ = events.send(get(&agent, &url, &events).map_or_else(Event::Failed, |()| Event::Done));
    })?;
    Ok(receiver)
}

/// ureq would send a URL's user and password with their escapes, such as `%40`, still in them.
fn credentials(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    let (login, _) = url.authority()?.as_str().rsplit_once('@')?;
    let no_password = (!login.contains(':')).then_some(b':');
    let login: Vec<u8> = percent_decode_str(login).chain(no_password).collect();
    Some(format!("Basic {}", BASE64_STANDARD.encode(login)))
}

fn get(agent: &Agent, url: &str, events: &SyncSender<Event>) -> Result<(), ureq::Error> {
    let mut request = agent.get(url);
    if let Some(credentials) = credentials(url) {
        request = request.header(AUTHORIZATION, credentials);
    }
    let body = request.call()?.into_body();
    let mut event = Event::Started(body.content_length());
    let mut body = body.into_reader();
    while events.send(event).is_ok() {
        let mut chunk = vec![0; CHUNK];
        match body.read(&mut chunk)? {
            0 => break,
            length => chunk.truncate(length),
        }
        event = Event::Data(chunk);
    }
    Ok(())
}
