//! Choosing the socket address of each of a node's listeners, so that none takes another's port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::num::NonZeroU32;

use crate::ListenError;
use nvmerail_proto::config::{Address, HostPort, Scheme};
use nvmerail_sys::host::nic;

#[derive(Clone, Debug)]
pub struct Binding {
    /// `None` for the metrics.
    pub scheme: Option<Scheme>,
    /// As the config has it.
    pub place: HostPort,
    pub local: SocketAddr,
    /// The only interface that it accepts clients on.
    pub interface: Option<NonZeroU32>,
    /// Whether `[::]` leaves IPv4 to others. `None` is the system's default.
    pub only_ipv6: Option<bool>,
}

impl Binding {
    /// One for each address, in order, and then one for the metrics. Nothing is bound yet.
    pub fn plan<'a>(
        addresses: impl Iterator<Item = &'a Address>,
        metrics: Option<&'a HostPort>,
    ) -> Result<Vec<Self>, ListenError> {
        let wanted = addresses.map(|address| (Some(address.scheme()), address.place()));
        let wanted = wanted.chain(metrics.map(|place| (None, place)));
        let mut all =
            wanted.map(|(scheme, place)| Self::alone(scheme, place)).collect::<Result<Vec<_>, _>>()?;
        for index in 0..all.len() {
            let has_ipv4_twin =
                all.iter().any(|other| other.local.is_ipv4() && other.shares_port_with(&all[index]));
            if has_ipv4_twin && all[index].local.ip() == Ipv6Addr::UNSPECIFIED {
                all[index].only_ipv6.get_or_insert(true);
            }
            if let Some(first) = all[..index].iter().find(|first| first.collides_with(&all[index])) {
                return Err(ListenError::Collision(first.name(), all[index].name()));
            }
        }
        Ok(all)
    }

    fn alone(scheme: Option<Scheme>, place: &HostPort) -> Result<Self, ListenError> {
        let local = (Ipv4Addr::UNSPECIFIED, 0).into();
        let mut binding = Self { scheme, place: place.clone(), local, interface: None, only_ipv6: None };
        let sockets = place.resolve().map_err(|cause| binding.refused(cause))?;
        binding.interface = place.interface().map_err(|cause| binding.refused(cause))?;
        binding.local = match sockets[..] {
            [_, both] if place.is_any() && has_ipv6() => both,
            _ => sockets.iter().copied().find(|&socket| nic::has_address(socket)).unwrap_or(sockets[0]),
        };
        binding.only_ipv6 = (place.is_any() && binding.local.is_ipv6()).then_some(false);
        if scheme == Some(Scheme::Rdma) && binding.interface.is_some() && binding.local.ip().is_unspecified()
        {
            return Err(binding.refused(io::Error::other(
                "RDMA cannot keep a wildcard to one interface; give its address",
            )));
        }
        Ok(binding)
    }

    /// RDMA has port numbers of its own.
    fn shares_port_with(&self, other: &Self) -> bool {
        let is_rdma = |binding: &Self| binding.scheme == Some(Scheme::Rdma);
        (self.local.port(), is_rdma(self)) == (other.local.port(), is_rdma(other))
            && self.local.port() != 0
            && self.interface.zip(other.interface).is_none_or(|(own, other)| own == other)
    }

    fn collides_with(&self, other: &Self) -> bool {
        let covers = |wide: &Self, ip: std::net::IpAddr| {
            let is_same_family = wide.local.is_ipv4() == ip.is_ipv4();
            wide.local.ip() == ip
                || (wide.local.ip().is_unspecified() && (is_same_family || wide.only_ipv6 == Some(false)))
        };
        self.shares_port_with(other) && (covers(self, other.local.ip()) || covers(other, self.local.ip()))
    }

    fn name(&self) -> String {
        match self.scheme {
            Some(scheme) => format!("{scheme}://{} in `listen`", self.place),
            None => format!("{} in `metrics`", self.place),
        }
    }

    pub fn refused(&self, cause: io::Error) -> ListenError {
        match self.scheme {
            Some(scheme) => ListenError::Bind { address: Address::at(scheme, self.place.clone()), cause },
            None => ListenError::Metrics { place: self.place.clone(), cause },
        }
    }
}

fn has_ipv6() -> bool {
    // Any other error will stop the listener too, and be reported there.
    !UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
        .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(listen: &str, metrics: Option<&str>) -> Result<Vec<Option<bool>>, ListenError> {
        let addresses: Vec<Address> = listen.split(' ').map(|text| text.parse().unwrap()).collect();
        let all = Binding::plan(addresses.iter(), metrics.map(|text| text.parse().unwrap()).as_ref());
        Ok(all?.iter().map(|binding| binding.only_ipv6).collect())
    }

    #[test]
    fn the_ipv6_wildcard_gives_up_ipv4_only_to_another_listener_on_its_port() {
        assert_eq!(plan("[::]:1 0.0.0.0:1", None).unwrap(), [Some(true), None]);
        assert_eq!(plan("rdma://127.0.0.1:1 rdma://[::]:1", None).unwrap(), [None, Some(true)]);
        assert_eq!(plan("redis://[::]:1", Some("0.0.0.0:1")).unwrap(), [Some(true), None]);
        for apart in ["[::]:1 0.0.0.0:2", "[::]:0 0.0.0.0:0", "[::]:1 rdma://0.0.0.0:1"] {
            assert_eq!(plan(apart, None).unwrap(), [None; 2], "{apart}");
        }
    }

    #[test]
    fn listeners_that_overlap_are_both_named() {
        for listen in [
            "tcp://*:1 tcp://127.0.0.1:1",
            "tcp://localhost:1 redis://127.1:1",
            "rdma://[::1]:1 rdma://[::]:1",
        ] {
            let said = plan(listen, None).unwrap_err().to_string();
            assert!(listen.split(' ').all(|address| said.contains(address)), "{said}");
        }
        let said = plan("0.0.0.0:1", Some("localhost:1")).unwrap_err().to_string();
        assert!(said.contains("localhost:1 in `metrics`"), "{said}");
    }
}
