//! Where a node listens and a client connects.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use super::error::BadValue;
use super::host_port::HostPort;
use crate::serde_as_text;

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

/// A URL such as `rdma://192.0.2.1:7400` or `tcp://[::1]:7400`. The scheme defaults to `tcp://`, and the
/// port to 7400, or for `redis://` to 6379. The rest is a [`HostPort`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    scheme: Scheme,
    place: HostPort,
}

impl Address {
    #[doc(hidden)]
    pub fn new(scheme: Scheme, socket: SocketAddr) -> Self {
        Self::at(scheme, socket.into())
    }

    #[doc(hidden)]
    pub fn at(scheme: Scheme, place: HostPort) -> Self {
        Self { scheme, place }
    }

    #[doc(hidden)]
    pub fn place(&self) -> &HostPort {
        &self.place
    }

    /// The transport.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The host name or IP address, without brackets or a zone.
    pub fn host(&self) -> &str {
        &self.place.host
    }

    /// The port. A listener on port 0 takes any free one.
    pub fn port(&self) -> u16 {
        self.place.port
    }

    /// `None` for a name, and for `*`.
    #[doc(hidden)]
    pub fn ip(&self) -> Option<IpAddr> {
        self.place.ip()
    }

    #[doc(hidden)]
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        self.place.resolve()
    }

    /// Whether it speaks this project's own protocol.
    #[doc(hidden)]
    pub fn is_native(&self) -> bool {
        self.scheme != Scheme::Redis
    }

    /// Whether it listens on every address of its machine.
    #[doc(hidden)]
    pub fn is_wildcard(&self) -> bool {
        self.place.known_ips().is_some_and(|ips| ips.iter().all(IpAddr::is_unspecified))
    }

    /// Where a client that reached the node at `seed` finds this listener. An IPv6 zone is local, so the seed's wins.
    #[doc(hidden)]
    pub fn seen_from(&self, seed: &Self) -> Self {
        let host = if self.is_wildcard() { seed.host() } else { self.host() }.to_owned();
        let zone = seed.place.zone.as_ref().or(self.place.zone.as_ref()).cloned();
        Self::at(self.scheme, HostPort { host, zone, port: self.port() })
    }

    #[doc(hidden)]
    pub fn with_port(&self, port: u16) -> Self {
        Self::at(self.scheme, HostPort { port, ..self.place.clone() })
    }

    /// Whether only this machine can reach it. Decided without a name lookup.
    #[doc(hidden)]
    pub fn is_loopback(&self) -> bool {
        self.place.known_ips().is_some_and(|ips| ips.iter().all(IpAddr::is_loopback))
    }
}

impl FromStr for Address {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let parse = || {
            if let Ok(port @ 1..) = text.trim().parse::<u16>() {
                return Err(Some(format!("write tcp://127.0.0.1:{port} for that port on this machine")));
            }
            let (scheme, rest) = text.trim().split_once("://").unwrap_or(("tcp", text.trim()));
            let (scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
                "rdma" => (Scheme::Rdma, DEFAULT_PORT),
                "tcp" => (Scheme::Tcp, DEFAULT_PORT),
                "redis" => (Scheme::Redis, DEFAULT_REDIS_PORT),
                _ => return Err(None),
            };
            Ok(Self::at(scheme, HostPort::parse(rest.trim_end_matches('/'), Some(default_port))?))
        };
        let example = "write tcp://HOST:PORT or rdma://HOST:PORT (a listener may be redis:// too), such as tcp://127.0.0.1:7400";
        parse().map_err(|fix| BadValue::new(text, "an address", fix.as_deref().unwrap_or(example)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.place)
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
            ("127.0.0.1:1", "tcp://127.0.0.1:1"),
            ("*:1", "tcp://*:1"),
            ("rdma://:1", "rdma://*:1"),
            ("tcp://:::1", "tcp://[::]:1"),
            ("tcp://::1", "tcp://[::1]:7400"),
            ("::1:17400", "tcp://[::1]:17400"),
            ("fd00::fe00:1/64", "tcp://[fd00::fe00:1]:7400"),
            ("rdma://192.0.2.1/24", "rdma://192.0.2.1:7400"),
            ("tcp://[FE80::1%enP1s0]:1", "tcp://[fe80::1%enP1s0]:1"),
            ("tcp://[fe80::1%25eth0]:1", "tcp://[fe80::1%eth0]:1"),
            ("[fe80::1]%eth0.7:1", "tcp://[fe80::1%eth0.7]:1"),
            ("fe80::1%25", "tcp://[fe80::1%25]:7400"),
            ("fe80::1%eth0:1", "tcp://[fe80::1%eth0]:1"),
            ("127.0.0.53%lo:1", "tcp://127.0.0.53%lo:1"),
            ("*%lo:1", "tcp://*%lo:1"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
            assert_eq!(shown.parse(), text.parse::<Address>());
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        let texts = [
            "",
            "7400",
            "http://a",
            "tcp://",
            "tcp://a:65536",
            "a:",
            "a b",
            "[a]:1",
            "[::1%]",
            "[::1%a]%b",
            "a/24",
        ];
        for text in texts {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
        let both = "tcp://::1:7400".parse::<Address>().unwrap_err().to_string();
        assert!(both.contains("[::1]:7400") && both.contains("[::1:7400]"), "{both}");
    }

    #[test]
    fn loopback_and_wildcards_are_known_in_every_spelling() {
        let kinds = |hosts: &[&str]| {
            let addresses = hosts.iter().map(|host| format!("{host}:1").parse::<Address>().unwrap());
            let mut kinds: Vec<_> =
                addresses.map(|address| (address.is_loopback(), address.is_wildcard())).collect();
            kinds.dedup();
            kinds
        };
        let loopback = [
            "127.1",
            "0x7f.1",
            "2130706433",
            "[::ffff:127.0.0.1]",
            "localhost.",
            "a.localhost",
            "ip6-localhost",
        ];
        assert_eq!(kinds(&loopback), [(true, false)]);
        assert_eq!(kinds(&["*", "", "0", "0.0.0.0", "[::]", "[0:0::0]", "*%lo"]), [(false, true)]);
        assert_eq!(
            kinds(&["0127.0.0.1", "127.0.0.256", "127.example", "notlocalhost", "localhost.example"]),
            [(false, false)]
        );
    }

    #[test]
    fn a_link_local_address_needs_a_zone_and_a_client_uses_its_own() {
        let address = |text: &str| text.parse::<Address>().unwrap();
        let resolved =
            |text| address(text).resolve().map(|all| all[0].to_string()).map_err(|why| why.to_string());
        assert_eq!(resolved("[fe80::1%lo]:1").unwrap(), "[fe80::1%1]:1");
        assert!(resolved("[fe80::1]:1").unwrap_err().contains("[fe80::1%eth0]"));
        assert!(resolved("[fe80::1%absent]:1").unwrap_err().contains("no interface absent"));
        assert_eq!(
            address("[fe80::2%node]:2").seen_from(&address("[fe80::1%own]:1")),
            address("[fe80::2%own]:2")
        );
    }
}
