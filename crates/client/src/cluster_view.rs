//! What a client knows of its cluster: the map, where it reaches each shard, and what to call them.

use crate::{Error, ErrorKind};
use nvmerail_proto::config::{Address, ClusterMap, Fingerprint, MapShard, MapVersion};
use nvmerail_proto::wire::Welcome;

#[derive(Clone)]
pub struct ClusterView {
    pub map: ClusterMap,
    pub fingerprint: Fingerprint,
    /// `None` for a node that is in no cluster.
    pub version: Option<MapVersion>,
    /// The address that the map came from, and the shard there.
    pub seed: Address,
    pub home: usize,
    /// For each shard, those that this client can use.
    addresses: Vec<Vec<Address>>,
}

impl ClusterView {
    pub fn new(map: ClusterMap, seed: Address, welcome: &Welcome) -> Self {
        Self { fingerprint: welcome.map, ..Self::of(map, welcome.version, seed, welcome.shard) }
    }

    /// `seed` leads to the shard `home`.
    pub fn of(map: ClusterMap, version: Option<MapVersion>, seed: Address, home: usize) -> Self {
        let mut addresses: Vec<_> =
            map.shards().iter().map(|shard| usable(&shard.addresses, &seed)).collect();
        // The seed may lead through a tunnel, where the map's own address would not do.
        if addresses.len() == 1 || !addresses[home].contains(&seed) {
            addresses[home] = vec![seed.clone()];
        }
        Self { fingerprint: map.fingerprint(), map, version, seed, home, addresses }
    }

    /// With a later map of the same cluster.
    pub fn updated(&self, map: ClusterMap, epoch: u64) -> Self {
        let version = self.version.map(|known| MapVersion { epoch, ..known });
        if self.is_same_shard(&map, self.home) {
            return Self::of(map, version, self.seed.clone(), self.home);
        }
        let addresses: Vec<_> =
            map.shards().iter().map(|shard| usable(&shard.addresses, &self.seed)).collect();
        let home = addresses.iter().position(|own| !own.is_empty()).unwrap_or(0);
        let seed = addresses[home].first().unwrap_or(&self.seed).clone();
        Self { fingerprint: map.fingerprint(), map, version, seed, home, addresses }
    }

    /// Whether a shard's number still leads where it did.
    pub fn is_same_shard(&self, later: &ClusterMap, shard: usize) -> bool {
        let own = &self.map.shards()[shard];
        // A shard that was alone has not told its name.
        let is_it = |other: &MapShard| {
            (own.node.is_empty() && !other.node.is_empty() && self.addresses.len() == 1)
                || own.addresses == other.addresses
        };
        later.shards().get(shard).is_some_and(is_it)
    }

    pub fn epoch(&self) -> u64 {
        self.version.map_or(0, |version| version.epoch)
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
            "{other}, has another cluster map than {own} ({}); check its `[cluster]` table and the addresses of both",
            self.map.difference(theirs)
        );
        Error::new(ErrorKind::MapMismatch, problem)
    }

    pub fn misdirection(&self, shard: usize, address: &Address, found: usize) -> Error {
        let problem = format!(
            "{}: shard {found} answers there; correct `listen` or `advertise` on one of them",
            self.describe(shard, address)
        );
        Error::new(ErrorKind::MapMismatch, problem)
    }
}

/// A node that is in no cluster passes on its `listen` as it is, wildcards and loopback included.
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
