//! `--listen`: a running trace as Prometheus metrics and as a pprof heap profile.
//!
//! The server has its own thread, and clients get only bytes that are already rendered, so the trace
//! never waits for one of them.

mod addresses;
mod connections;
pub mod gauges;
mod host;
mod metrics;
mod pages;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::header::{AGE, CONTENT_TYPE};
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use heaptrace_report::ReportOptions;
use heaptrace_trace::tracer::Tracer;
use tokio::sync::oneshot;

use self::gauges::SharedPage;
use self::pages::{Kind, Pages};

const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
pub const TRACE_PATHS: [&str; 2] = ["/metrics", "/debug/pprof/heap"];
const INDEX: &str = "heaptrace serves /metrics and /debug/pprof/heap\n";

/// Reads `PORT`, `localhost:PORT`, `IPV4:PORT` or `[IPV6]:PORT`. A bare port is on loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()).map_err(|_| {
        "write a port for loopback, as in 9466, or an IP address and a port, as in 0.0.0.0:9466".into()
    })
}

/// A port that is ours, and that nothing answers on yet.
pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    /// Call it before the trace starts, so that a bad address costs the target nothing.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let socket = TcpListener::bind(address).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse => "choose another port, or find its owner with `ss -ltnp`",
                ErrorKind::PermissionDenied => "choose a port above 1023",
                _ => "give --listen an address of this machine, or only a port",
            };
            anyhow!("cannot listen on {address}: {error}; {remedy}")
        })?;
        socket.set_nonblocking(true)?;
        Ok(Self { address: socket.local_addr()?, socket })
    }

    fn is_local(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }

    /// A sentence that tells the user where to look.
    pub fn announcement(&self, paths: &[&str]) -> String {
        let address = self.address;
        let warning = if self.is_local() { "" } else { " to anyone who can reach it, with no password" };
        let places = Vec::from_iter(paths.iter().map(|path| format!("http://{address}{path}")));
        format!("Serving {}{warning}", places.join(" and "))
    }

    /// Of the `options`, the minimum age and the wrappers apply.
    pub fn serve(self, tracer: &Tracer, options: &ReportOptions) -> Result<Server> {
        self.start(routes(Pages::new(tracer.clone(), options.clone())))
    }

    pub fn serve_page(self, page: SharedPage) -> Result<Server> {
        let metrics = get(async move || ([(CONTENT_TYPE, METRICS_TYPE)], page.get()));
        self.start(
            Router::new()
                .route("/metrics", metrics)
                .fallback((StatusCode::NOT_FOUND, "heaptrace serves /metrics\n")),
        )
    }

    /// Starts a thread, which inherits the caller's signal mask.
    fn start(self, mut routes: Router) -> Result<Server> {
        let (stop, stopped) = oneshot::channel::<()>();
        if self.is_local() {
            routes = routes.layer(from_fn(host::refuse_other_names));
        }
        let (ready, started) = std::sync::mpsc::channel();
        let serve = async move {
            let socket = tokio::net::TcpListener::from_std(self.socket)?;
            let _ = ready.send(());
            tokio::select! {
                _ = stopped => {}
                () = connections::accept(socket, routes) => {}
            }
            Ok(())
        };
        let thread =
            std::thread::Builder::new().name("http".into()).spawn(|| crate::runtime::block_on(serve))?;
        if started.recv().is_err() {
            let cause = thread.join().ok().and_then(Result::err);
            return Err(cause.unwrap_or(anyhow!("it failed")).context("cannot start the server"));
        }
        Ok(Server(Some((stop, thread))))
    }
}

/// Dropping it closes every connection and frees the port.
pub struct Server(Option<(oneshot::Sender<()>, JoinHandle<Result<()>>)>);

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn routes(pages: Pages) -> Router {
    Router::new()
        .route("/", get(INDEX))
        .route("/metrics", get(|State(pages)| respond(pages, Kind::Metrics)))
        .route("/debug/pprof/heap", get(|State(pages), Query(query)| heap(pages, query, Kind::Pprof)))
        // Go serves the same four sample types under this name, which is the one that collectors ask for.
        .route("/debug/pprof/allocs", get(|State(pages), Query(query)| heap(pages, query, Kind::FittedPprof)))
        .fallback((StatusCode::NOT_FOUND, INDEX))
        .with_state(pages)
}

async fn heap(pages: Pages, query: HashMap<String, String>, kind: Kind) -> Response {
    let asks = |name| query.get(name).is_some_and(|value| value != "0");
    // To ignore it would pass off the whole trace as a few seconds of it.
    if asks("seconds") {
        let remedy = "`seconds` is not supported: fetch two profiles, and give the first to -diff_base";
        return refuse(StatusCode::BAD_REQUEST, remedy);
    }
    if asks("debug") {
        return refuse(StatusCode::BAD_REQUEST, "`debug` is not supported: use `go tool pprof -traces`");
    }
    respond(pages, kind).await
}

async fn respond(pages: Pages, kind: Kind) -> Response {
    let content_type = match kind {
        Kind::Metrics => METRICS_TYPE,
        Kind::Pprof | Kind::FittedPprof => "application/octet-stream",
    };
    match pages.get(kind).await {
        Ok(page) => {
            let headers = [(CONTENT_TYPE, content_type.into()), (AGE, page.age.as_secs().to_string())];
            (headers, page.body).into_response()
        }
        Err(error) => refuse(StatusCode::SERVICE_UNAVAILABLE, &format!("{error:#}")),
    }
}

/// pprof shows the reason only if this header is there.
fn refuse(status: StatusCode, reason: &str) -> Response {
    (status, [("x-go-pprof", "1")], format!("{reason}\n")).into_response()
}

#[cfg(test)]
mod tests {
    use super::parse_address;

    #[test]
    fn only_an_explicit_address_leaves_loopback() {
        for (text, address) in [
            ("9466", "127.0.0.1:9466"),
            ("localhost:80", "127.0.0.1:80"),
            ("0.0.0.0:9466", "0.0.0.0:9466"),
            ("[::1]:9466", "[::1]:9466"),
        ] {
            assert_eq!(parse_address(text).unwrap().to_string(), address);
        }
        for text in ["", ":9466", "65536", "-1", "127.0.0.1", "::1:9466", "localhost:", "host:9466"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
