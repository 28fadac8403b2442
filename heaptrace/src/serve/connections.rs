//! Accepts clients, within limits on their rate, their number and their time.

use std::collections::VecDeque;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

const MOST_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(60);
/// A connection carries one request, so this also limits requests. The rest wait in the kernel.
const BETWEEN_CONNECTIONS: Duration = Duration::from_millis(10);
const LONGEST_REQUEST_BYTES: usize = 16 << 10;

pub async fn accept(socket: TcpListener, routes: Router) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        // An error, such as a lack of descriptors, may pass.
        if let Ok((stream, _)) = socket.accept().await {
            open.retain(|connection| !connection.is_finished());
            // The oldest goes, not the newest, or stalled clients would lock the others out.
            if open.len() >= MOST_CONNECTIONS {
                open.pop_front().inspect(JoinHandle::abort);
            }
            let exchange = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(LONGEST_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
            open.push_back(tokio::spawn(async { drop(timeout(LONGEST_CONNECTION, exchange).await) }));
        }
        sleep(BETWEEN_CONNECTIONS).await;
    }
}
