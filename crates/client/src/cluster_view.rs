//! What a client knows of its cluster: the map, where it reaches each shard, and what to call them.

use crate::{Error, ErrorKind};
use nvmerail_proto::config::{Address, ClusterMap, Fingerprint};
use nvmerail_proto::wire::Welcome;

#[derive(Clone)]
pub struct ClusterView {
    pub map: ClusterMap,
    pub fingerprint: Fingerprint,
    /// The address that the map came from, and the shard there.
    pub seed: Address,
    pub home: usize,
    /// For each shard, those that this client can use.
    addresses: Vec<Vec<Address>>,
}

impl ClusterView {
    pub fn new(map: ClusterMap, seed: Address, welcome: &Welcome) -> Self {
        let mut addresses: Vec<_> =
            map.shards().iter().map(|shard| usable(&shard.addresses, &seed)).collect();
        // The seed may lead through a tunnel, where the map's own address would not do.
        if addresses.len() == 1 || !addresses[welcome.shard].contains(&seed) {
            addresses[welcome.shard] = vec![seed.clone()];
        }
        Self { map, fingerprint: welcome.map, seed, home: welcome.shard, addresses }
    }

    /// All addresses of a shard, starting with the one whose turn it is.
    pub fn addresses(&self, shard: usize, turn: usize) -> Vec<Address> {
        let all = &self.addresses[shard];
        all.iter().cycle().skip(turn % all.len().max(1)).take(all.len()).cloned().collect()
    }

    pub fn check_reachable(&self, shard: usize) -> Result<(), Error> {
        if !self.addresses[shard].is_empty() {
            return Ok(());
        }
        let (name, scheme) = (self.name(shard), self.seed.scheme());
        let problem = format!(
            "{name} has no {scheme}:// address that this client can reach; give it one, or connect over \
             a transport that every shard has"
        );
        Err(Error::new(ErrorKind::Unavailable, problem))
    }

    fn name(&self, shard: usize) -> String {
        match self.map.shards()[shard].node.as_str() {
            "" => format!("shard {shard}"),
            node => format!("node {node}, shard {shard}"),
        }
    }

    pub fn describe(&self, shard: usize, address: &Address) -> String {
        if self.addresses.len() == 1 {
            address.to_string()
        } else {
            format!("{}, at {address}", self.name(shard))
        }
    }

    /// In a cluster, an unreachable node makes only its own keys unavailable.
    pub fn unreachable(&self, error: Error) -> Error {
        let is_silent = matches!(error.kind(), ErrorKind::Connection | ErrorKind::TimedOut);
        match is_silent && self.map.nodes().len() > 1 {
            true => Error::new(ErrorKind::Unavailable, format!("cannot reach {error}")),
            false => error,
        }
    }

    pub fn disagreement(&self, shard: usize, address: &Address, theirs: &ClusterMap) -> Error {
        let (other, own) = (self.describe(shard, address), self.describe(self.home, &self.seed));
        let problem = format!(
            "{other}, has another cluster map than {own} ({}); give every node the same map, and restart them",
            self.map.difference(theirs)
        );
        Error::new(ErrorKind::MapMismatch, problem)
    }

    pub fn misdirection(&self, shard: usize, address: &Address, found: usize) -> Error {
        let problem = format!(
            "{}: shard {found} answers there; correct the addresses in the cluster map, or that node's `cluster.node`",
            self.describe(shard, address)
        );
        Error::new(ErrorKind::MapMismatch, problem)
    }
}

/// A node with no map file passes on its `listen` as it is, wildcards and loopback included.
fn usable(addresses: &[Address], seed: &Address) -> Vec<Address> {
    let alike = addresses.iter().filter(|address| address.scheme() == seed.scheme());
    let concrete = alike.map(|address| address.seen_from(seed));
    let (loopback, public): (Vec<_>, Vec<_>) = concrete.partition(Address::is_loopback);
    if seed.is_loopback() && !loopback.is_empty() { loopback } else { public }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_reached_over_the_seed_s_transport_and_never_at_another_machine_s_loopback() {
        for (seed, listed, expected) in [
            ("tcp://host:1", "rdma://192.0.2.1:2 tcp://0.0.0.0:2", "tcp://host:2"),
            ("tcp://host:1", "tcp://127.0.0.1:2 tcp://192.0.2.1:2", "tcp://192.0.2.1:2"),
            ("tcp://localhost:1", "tcp://127.0.0.1:2 tcp://192.0.2.1:2", "tcp://127.0.0.1:2"),
            ("tcp://localhost:1", "tcp://192.0.2.1:2", "tcp://192.0.2.1:2"),
            ("rdma://host:1", "rdma://a:2 tcp://a:2 rdma://b:2", "rdma://a:2 rdma://b:2"),
            ("rdma://host:1", "tcp://a:2", ""),
        ] {
            let parse =
                |text: &str| text.split_whitespace().map(|url| url.parse().unwrap()).collect::<Vec<_>>();
            assert_eq!(usable(&parse(listed), &seed.parse().unwrap()), parse(expected), "{seed}");
        }
    }
}
