//! Asking a node's HTTP port.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// Returns the status code and the body.
pub fn send(address: SocketAddr, request: &str) -> (u16, String) {
    let (mut socket, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(request.as_bytes()).and_then(|()| socket.read_to_string(&mut response)).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

pub fn get(address: SocketAddr, path: &str) -> (u16, String) {
    send(address, &format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n"))
}

/// Takes a name, and after it any parts of the labels, with spaces between.
pub fn values(metrics: &str, selector: &str) -> Vec<f64> {
    let words: Vec<_> = selector.split(' ').collect();
    let is_it = |line: &&str| {
        line.split(['{', ' ']).next() == Some(words[0]) && words.iter().all(|word| line.contains(word))
    };
    metrics.lines().filter(is_it).map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}
