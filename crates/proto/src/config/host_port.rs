//! A host and a port, in the forms that `ss`, `netstat`, `ip`, `getent` and `curl` take or print.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::str::FromStr;

use serde::de::{Deserializer, Error};

use super::error::BadValue;
use super::settings::Scalar;
use crate::os_error::check_descriptors;

/// Every address of both families.
const ANY: &str = "*";

/// Such as `192.0.2.1:7409`, `[fe80::1%eth0]:7409`, `node-1:7409` or `*:7409`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// In lower case, but otherwise as it was written, since a cluster map's fingerprint covers the text.
    #[doc(hidden)]
    pub host: String,
    /// The name or the index of an interface.
    #[doc(hidden)]
    pub zone: Option<String>,
    #[doc(hidden)]
    pub port: u16,
}

impl From<SocketAddr> for HostPort {
    fn from(socket: SocketAddr) -> Self {
        let scope =
            if let SocketAddr::V6(socket) = socket { NonZeroU32::new(socket.scope_id()) } else { None };
        Self {
            host: socket.ip().to_string(),
            zone: scope.map(|index| index.to_string()),
            port: socket.port(),
        }
    }
}

impl HostPort {
    /// The error is the fix, where there is a more exact one than an example.
    #[doc(hidden)]
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, Option<String>> {
        let (host, zone, port) = split(text)?;
        let is_name = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
        let host = match host {
            "" if port.is_some() => ANY,
            ANY => ANY,
            _ if host.parse::<Ipv6Addr>().is_ok() || (!host.is_empty() && is_name(host)) => host,
            _ => return Err(None),
        };
        // In a URL the percent sign is itself escaped.
        let zone = zone.map(|zone| {
            zone.strip_prefix("25").filter(|name| name.starts_with(char::is_alphabetic)).unwrap_or(zone)
        });
        if zone.is_some_and(|zone| zone.is_empty() || !is_name(zone)) {
            return Err(None);
        }
        let port = port
            .map_or(default_port, |port| port.parse().ok().or_else(|| port_of_service(port)))
            .ok_or(None)?;
        Ok(Self { host: host.to_ascii_lowercase(), zone: zone.map(str::to_owned), port })
    }

    /// `None` for a name, and for `*`.
    #[doc(hidden)]
    pub fn ip(&self) -> Option<IpAddr> {
        let ip = self.host.parse::<IpAddr>().ok().or_else(|| short_ipv4(&self.host).map(IpAddr::V4));
        ip.map(|ip| ip.to_canonical())
    }

    /// Whether it is `*`, which stands for both families.
    #[doc(hidden)]
    pub fn is_any(&self) -> bool {
        self.host == ANY
    }

    /// What it stands for without a name lookup. No name server gets a say in the names of loopback.
    pub(super) fn known_ips(&self) -> Option<Vec<IpAddr>> {
        let name = self.host.strip_suffix('.').unwrap_or(&self.host);
        match name {
            ANY => Some(vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]),
            "ip6-localhost" | "ip6-loopback" => Some(vec![Ipv6Addr::LOCALHOST.into()]),
            _ if name.rsplit('.').next() == Some("localhost") => {
                Some(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
            }
            _ => self.ip().map(|ip| vec![ip]),
        }
    }

    /// Never empty. IPv4 comes first, so that both ends make the same choice for `localhost`.
    #[doc(hidden)]
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut sockets: Vec<_> = match self.known_ips() {
            Some(ips) => ips.into_iter().map(|ip| SocketAddr::new(ip, self.port)).collect(),
            None => look_up(&self.host, self.port, "check the host name")?,
        };
        for socket in &mut sockets {
            if let SocketAddr::V6(socket) = socket
                && socket.ip().is_unicast_link_local()
            {
                let lacking = || {
                    io::Error::other(format!(
                        "a link-local address needs its interface, as in [{}%eth0]",
                        socket.ip()
                    ))
                };
                let scope = self.interface()?.or(NonZeroU32::new(socket.scope_id())).ok_or_else(lacking)?;
                socket.set_scope_id(scope.get());
            }
        }
        sockets.sort_by_key(SocketAddr::is_ipv6);
        if sockets.is_empty() {
            return Err(io::Error::other("the host name has no address"));
        }
        Ok(sockets)
    }

    /// The index of the interface that its zone names.
    #[doc(hidden)]
    pub fn interface(&self) -> io::Result<Option<NonZeroU32>> {
        let Some(zone) = &self.zone else { return Ok(None) };
        let fix = format!("this machine has no interface {zone}, so see `ip link`");
        match look_up(&format!("fe80::%{zone}"), 0, &fix)?[..] {
            [SocketAddr::V6(socket), ..] => Ok(NonZeroU32::new(socket.scope_id())),
            _ => Err(io::Error::other(fix)),
        }
    }

    /// The same zone, with the address and the port that a listener got.
    #[doc(hidden)]
    pub fn bound_to(&self, socket: SocketAddr) -> Self {
        let bound = Self::from(socket);
        Self { zone: self.zone.clone().or(bound.zone), ..bound }
    }
}

fn look_up(host: &str, port: u16, fix: &str) -> io::Result<Vec<SocketAddr>> {
    let failed =
        |cause| check_descriptors().err().unwrap_or_else(|| io::Error::other(format!("{cause}; {fix}")));
    Ok((host, port).to_socket_addrs().map_err(failed)?.collect())
}

/// The host, the zone and the port.
type Parts<'a> = (&'a str, Option<&'a str>, Option<&'a str>);

fn split(text: &str) -> Result<Parts<'_>, Option<String>> {
    fn cut(text: &str, separator: char) -> (&str, Option<&str>) {
        text.rsplit_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
    }
    let is_ipv6 = |text: &str| cut(text, '%').0.parse::<Ipv6Addr>().is_ok();
    if let Some(bracketed) = text.strip_prefix('[') {
        let (inside, rest) = bracketed.split_once(']').filter(|(inside, _)| is_ipv6(inside)).ok_or(None)?;
        let ((host, zone), (between, port)) = (cut(inside, '%'), cut(rest, ':'));
        // `ss` puts the zone after the bracket.
        return match (zone, between.strip_prefix('%')) {
            _ if between.is_empty() => Ok((host, zone, port)),
            (None, Some(zone)) => Ok((host, Some(zone), port)),
            _ => Err(None),
        };
    }
    // `ip address` adds the length of the subnet's prefix.
    let text = match cut(text, '/') {
        (address, Some(bits)) if address.parse::<IpAddr>().is_ok() && bits.parse::<u8>().is_ok() => address,
        _ => text,
    };
    let (before, port) = cut(text, ':');
    let is_whole = is_ipv6(text) && !before.contains('%');
    // `netstat` prints no brackets, so a last group that looks like a port may be one.
    if let Some(port) =
        port.filter(|port| is_whole && is_ipv6(before) && port.parse().is_ok_and(|port: u16| port > 1023))
    {
        return Err(Some(format!(
            "write [{before}]:{port} if {port} is the port, and [{text}] if it is not"
        )));
    }
    let (host, port) = if is_whole { (text, None) } else { (before, port) };
    let (host, zone) = cut(host, '%');
    Ok((host, zone, port))
}

/// As inet_aton(3) reads it, so that `0` and `127.1` are known for what the resolver will make of them.
fn short_ipv4(host: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| match part.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => u32::from_str_radix(part, if part.starts_with('0') { 8 } else { 10 }).ok(),
    };
    let parts: Vec<_> = host.split('.').map(number).collect::<Option<_>>()?;
    let (last, leading) = parts.split_last().filter(|(_, leading)| leading.len() < 4)?;
    let mut octets = last.to_be_bytes();
    for (octet, &part) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(part).ok().filter(|_| *octet == 0)?;
    }
    Some(octets.into())
}

/// Without `-n`, `ss` prints a port by its name.
fn port_of_service(name: &str) -> Option<u16> {
    std::fs::read_to_string("/etc/services").ok()?.lines().find_map(|line| {
        let words: Vec<_> = line.split('#').next()?.split_whitespace().collect();
        words.get(1)?.strip_suffix("/tcp")?.parse().ok().filter(|_| words.contains(&name))
    })
}

impl FromStr for HostPort {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let example = || "write a host and a port, such as \"127.0.0.1:7409\"".to_owned();
        Self::parse(text.trim(), None)
            .map_err(|fix| BadValue::new(text, "an address", fix.unwrap_or_else(example)))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let zone = self.zone.as_ref().map_or_else(String::new, |zone| format!("%{zone}"));
        write_host_and_port(f, &format!("{}{zone}", self.host), self.port)
    }
}

pub fn write_host_and_port(f: &mut fmt::Formatter<'_>, host: &str, port: u16) -> fmt::Result {
    if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
}

/// It may be written as a URL, and `off` is none.
pub fn http_address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<HostPort>, D::Error> {
    let text = from.deserialize_any(Scalar("an address such as \"127.0.0.1:7409\""))?;
    let plain = match text.trim().split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
        _ => text.trim(),
    };
    match plain.trim_end_matches('/').trim_end_matches("/metrics") {
        word if word.eq_ignore_ascii_case("off") || word.eq_ignore_ascii_case("false") => Ok(None),
        address => address.parse().map(Some).map_err(|error| Error::custom(format!("{error}, or \"off\""))),
    }
}
