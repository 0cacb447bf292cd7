//! Where a node listens and a client connects.

use std::fmt;
use std::io;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use super::as_text::serde_as_text;
use super::error::BadValue;

const DEFAULT_PORT: u16 = 7400;
/// The one that Redis clients assume.
const DEFAULT_REDIS_PORT: u16 = 6379;

/// A transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// `rdma://`: verbs and rdma_cm.
    Rdma,
    /// `tcp://`.
    Tcp,
    /// `redis://`: a subset of the Redis protocol, for Redis clients only.
    Redis,
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
            Self::Redis => "redis",
        })
    }
}

/// A URL such as `rdma://192.0.2.1:7400` or `tcp://[::1]:7400`. The port defaults to 7400,
/// and for `redis://` to 6379.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    scheme: Scheme,
    host: String,
    port: u16,
}

impl Address {
    pub(crate) fn new(scheme: Scheme, socket: SocketAddr) -> Self {
        Self { scheme, host: socket.ip().to_string(), port: socket.port() }
    }

    /// The transport.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The host name or IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port. A listener on port 0 takes any free one.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Never empty. IPv4 comes first, so that both ends make the same choice for `localhost`.
    pub(crate) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut sockets: Vec<_> = (self.host.as_str(), self.port).to_socket_addrs()?.collect();
        sockets.sort_by_key(SocketAddr::is_ipv6);
        if sockets.is_empty() {
            return Err(io::Error::other("the host name has no address"));
        }
        Ok(sockets)
    }

    /// Whether it speaks this project's own protocol.
    pub(crate) fn is_native(&self) -> bool {
        self.scheme != Scheme::Redis
    }

    /// Whether it listens on every address of its machine.
    pub(crate) fn is_wildcard(&self) -> bool {
        self.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified())
    }

    pub(crate) fn on_host_of(&self, other: &Self) -> Self {
        Self { host: other.host.clone(), ..self.clone() }
    }

    pub(crate) fn with_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    /// Whether only this machine can reach it. Decided without a name lookup.
    pub(crate) fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    }
}

/// Splits `host`, `host:port` or `[v6]:port`.
pub(super) fn host_and_port(text: &str, default_port: u16) -> Option<(String, u16)> {
    let (host, rest) = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').filter(|(host, _)| host.parse::<Ipv6Addr>().is_ok())?,
        None => {
            let (host, rest) = text.split_at(text.find(':').unwrap_or(text.len()));
            let plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
            (!host.is_empty() && host.chars().all(plain)).then_some((host, rest))?
        }
    };
    let port = if rest.is_empty() { default_port } else { rest.strip_prefix(':')?.parse().ok()? };
    Some((host.to_ascii_lowercase(), port))
}

pub(super) fn write_host_and_port(f: &mut fmt::Formatter<'_>, host: &str, port: u16) -> fmt::Result {
    if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
}

impl FromStr for Address {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let parse = || {
            let (scheme, rest) = text.trim().split_once("://")?;
            let (scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
                "rdma" => (Scheme::Rdma, DEFAULT_PORT),
                "tcp" => (Scheme::Tcp, DEFAULT_PORT),
                "redis" => (Scheme::Redis, DEFAULT_REDIS_PORT),
                _ => return None,
            };
            let (host, port) = host_and_port(rest.trim_end_matches('/'), default_port)?;
            Some(Self { scheme, host, port })
        };
        let fix = "write tcp://HOST:PORT or rdma://HOST:PORT (a listener may be redis:// too), such as tcp://127.0.0.1:7400";
        parse().ok_or_else(|| BadValue::new(text, "an address", fix))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.scheme)?;
        write_host_and_port(f, &self.host, self.port)
    }
}

serde_as_text!(Address);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_back_in_one_spelling() {
        for (text, shown) in [
            ("tcp://127.0.0.1:1", "tcp://127.0.0.1:1"),
            (" RDMA://Node-1/ ", "rdma://node-1:7400"),
            ("tcp://[::1]:9", "tcp://[::1]:9"),
            ("redis://cache", "redis://cache:6379"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in ["", "127.0.0.1:1", "http://a", "tcp://", "tcp://a:65536", "tcp://::1", "tcp://a b"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
