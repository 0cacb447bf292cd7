//! As much HTTP as a scraper or a probe needs: one GET for each connection, all on one thread.
//!
//! No socket blocks, so a silent client holds up no other.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nvmerail_proto::text::one_line;
use nvmerail_server::Listener;
use nvmerail_sys::host::wake::{Waker, Watch};

/// One more displaces the oldest.
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST: usize = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_secs(1);

pub struct Response {
    status: u16,
    content_type: &'static str,
    body: String,
}

impl Response {
    pub fn text(status: u16, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: one_line(line) + "\n" }
    }

    pub fn metrics(body: String) -> Self {
        Self { status: 200, content_type: "text/plain; version=0.0.4; charset=utf-8", body }
    }

    fn encode(&self, with_body: bool) -> Vec<u8> {
        let Self { status, content_type, body } = self;
        let reason = match status {
            200 => "OK",
            404 => "Not Found",
            405 => "Method Not Allowed",
            503 => "Service Unavailable",
            _ => "Bad Request",
        };
        format!(
            "HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
             X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n{}",
            body.len(),
            if with_body { body } else { "" }
        )
        .into_bytes()
    }
}

struct Exchange {
    socket: TcpStream,
    deadline: Instant,
    request: Vec<u8>,
    /// With how much of it has been sent.
    response: Option<(Vec<u8>, usize)>,
}

impl Exchange {
    /// Goes on until the response has left, or the socket would block.
    fn advance(&mut self, get: &impl Fn(&str) -> Response) -> io::Result<()> {
        loop {
            let moved = match &mut self.response {
                Some((bytes, sent)) if *sent == bytes.len() => return Ok(()),
                Some((bytes, sent)) => self.socket.write(&bytes[*sent..]).inspect(|moved| *sent += moved)?,
                None => {
                    let mut part = [0; 4096];
                    let moved = self.socket.read(&mut part)?;
                    self.request.extend_from_slice(&part[..moved]);
                    self.response = respond(&self.request, get).map(|bytes| (bytes, 0));
                    moved
                }
            };
            if moved == 0 {
                return Ok(());
            }
        }
    }
}

/// `None` until the request's head is whole.
fn respond(bytes: &[u8], get: &impl Fn(&str) -> Response) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    let response = match (request.parse(bytes), request.method, request.path) {
        (Ok(httparse::Status::Partial), ..) if bytes.len() < MAX_REQUEST => return None,
        (Ok(httparse::Status::Complete(_)), Some("GET" | "HEAD"), Some(target)) => {
            get(target.split_once('?').map_or(target, |(path, _query)| path))
        }
        (Ok(httparse::Status::Complete(_)), ..) => Response::text(405, "use GET"),
        _ => Response::text(400, "this port serves metrics over plain HTTP; values are on those of `listen`"),
    };
    Some(response.encode(request.method != Some("HEAD")))
}

pub fn serve(
    mut listener: Listener,
    waker: &Waker,
    is_stopping: impl Fn() -> bool,
    get: impl Fn(&str) -> Response,
) {
    let mut exchanges = Vec::<Exchange>::new();
    // A node that is out of descriptors gives this one up, so that it can still say so.
    let mut spare = File::open("/").ok();
    loop {
        waker.prepare();
        if is_stopping() {
            return;
        }
        let mut sockets = listener.accept();
        if sockets.is_empty() && listener.fault().is_some() {
            spare = None;
            sockets = listener.accept();
            if let Some(why) = listener.fault().filter(|_| sockets.is_empty() && exchanges.is_empty()) {
                tracing::warn!("the listener for metrics is down: {why}");
            }
        }
        let now = Instant::now();
        let begin =
            |socket| Exchange { socket, deadline: now + TIME_LIMIT, request: Vec::new(), response: None };
        exchanges.extend(sockets.into_iter().map(begin));
        exchanges.retain_mut(|exchange| {
            now < exchange.deadline
                && exchange.advance(&get).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        });
        exchanges.drain(..exchanges.len().saturating_sub(MAX_CLIENTS));
        // Before another listener takes it.
        spare = spare.or_else(|| File::open("/").ok());
        let mut watch = Watch::default();
        listener.watch(&mut watch);
        for Exchange { socket, response, .. } in &exchanges {
            if response.is_some() { watch.writable(socket.as_fd()) } else { watch.readable(socket.as_fd()) }
        }
        waker.sleep(watch, TICK);
    }
}
