//! Keeps web pages away from a server on loopback.
//!
//! A page can point its own domain at 127.0.0.1 and then read what is served there. The browser still sends that
//! domain as `Host`.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::Response;

pub async fn refuse_other_names(request: Request, next: Next) -> Response {
    if request.headers().get_all(HOST).iter().all(|host| is_beyond_dns(host.as_bytes())) {
        return next.run(request).await;
    }
    let remedy = "heaptrace listens on loopback, so the Host header must be localhost or an IP address";
    super::refuse(StatusCode::FORBIDDEN, remedy)
}

/// Any port will do, since a tunnel may have another.
fn is_beyond_dns(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host();
        name.trim_end_matches('.').eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
