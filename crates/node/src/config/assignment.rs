//! Finding a node's own shards in its cluster map.

use std::sync::Arc;

use nvmerail_proto::config::{Address, ClusterMap, ConfigError, MapShard, ShardAssignment};
use nvmerail_proto::text::count;

use super::Config;

impl Config {
    /// Reads the map that `cluster.map` names, and checks that this node is in it.
    #[doc(hidden)]
    pub fn cluster_map(&self) -> Result<Option<ClusterMap>, ConfigError> {
        Ok(self.assignments()?.map(|assignments| ClusterMap::clone(&assignments[0].map)))
    }

    /// The number of each of its shards, as `status` shows it.
    #[doc(hidden)]
    pub fn shard_numbers(&self) -> Result<Vec<usize>, ConfigError> {
        let Some(assignments) = self.assignments()? else { return Ok((0..self.shards.len()).collect()) };
        Ok(assignments.iter().map(|assignment| assignment.number).collect())
    }

    /// One for each shard, or `None` if the node has no map file.
    #[doc(hidden)]
    pub fn assignments(&self) -> Result<Option<Vec<ShardAssignment>>, ConfigError> {
        let Some(path) = &self.cluster.map else { return Ok(None) };
        self.validate()?;
        let map = Arc::new(ClusterMap::load(path)?);
        let assign = |number| ShardAssignment { map: Arc::clone(&map), number };
        Ok(Some(self.find_in(&map)?.into_iter().map(assign).collect()))
    }

    fn find_in(&self, map: &ClusterMap) -> Result<Vec<usize>, ConfigError> {
        let unfit = |problem| Err(ConfigError::Map { path: self.cluster.map.clone(), problem });
        let nodes = map.nodes().join(", ");
        let listens_at = |address: &Address| self.shards.iter().any(|shard| shard.listen.contains(address));
        let by_address = map.shards().iter().find(|shard| shard.addresses.iter().any(listens_at));
        let Some(name) = self.cluster.node.as_ref().or(by_address.map(|shard| &shard.node)) else {
            return unfit(format!(
                "has no address of this node's `listen`; set `cluster.node` to one of {nodes}"
            ));
        };
        let numbers = map.shards_of(name);
        if numbers.is_empty() {
            return unfit(format!("has no node {name:?}; set `cluster.node` to one of {nodes}"));
        }
        let is_another_s = |shard: &&MapShard| shard.node != *name && shard.addresses.iter().any(listens_at);
        if let Some(other) = map.shards().iter().find(is_another_s) {
            let other = &other.node;
            return unfit(format!(
                "gives node {other} an address of this node's `listen`, but this is node {name}; correct \
                 `cluster.node` or `listen`"
            ));
        }
        if numbers.len() != self.shards.len() {
            let (there, here) = (count(numbers.len(), "shard"), self.shards.len());
            return unfit(format!(
                "gives node {name} {there}, but its config has {here}; correct one of them"
            ));
        }
        for (own, &number) in self.shards.iter().zip(&numbers) {
            let is_served = |address: &&Address| own.listen.iter().any(|listen| may_serve(listen, address));
            if let Some(address) = map.shards()[number].addresses.iter().find(|found| !is_served(found)) {
                return unfit(format!(
                    "sends clients of node {name} to {address} for shard {number}, which does not listen \
                     there; correct `listen`, `cluster.node` or the order of the shards"
                ));
            }
        }
        Ok(numbers)
    }
}

/// A host name always passes, since clients may resolve it differently.
fn may_serve(listen: &Address, public: &Address) -> bool {
    (listen.scheme(), listen.port()) == (public.scheme(), public.port())
        && (listen.is_wildcard() || listen.ip().zip(public.ip()).is_none_or(|(own, other)| own == other))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(node: Option<&str>, listen: &[&str]) -> Result<Vec<usize>, ConfigError> {
        let shard = |(node, url): (&str, &str)| (node.to_owned(), vec![url.parse().unwrap()]);
        let shards = [("a", "tcp://192.0.2.1:1"), ("b", "tcp://192.0.2.2:1"), ("a", "tcp://192.0.2.1:2")];
        let mut text = "insecure = true\ncluster.map = \"m\"\n".to_owned();
        text.extend(node.map(|node| format!("cluster.node = {node:?}\n")));
        text.extend(
            listen.iter().map(|at| format!("[[shard]]\nlisten = [\"tcp://{at}\"]\ndrives = [{at:?}]\n")),
        );
        Config::parse(&text, "node.toml").unwrap().find_in(&ClusterMap::balanced(shards.map(shard)).unwrap())
    }

    #[test]
    fn a_node_finds_itself_by_name_or_by_address() {
        assert_eq!(find(None, &["192.0.2.1:1", "192.0.2.1:2"]).unwrap(), [0, 2]);
        assert_eq!(find(Some("b"), &["0.0.0.0:1"]).unwrap(), [1]);
    }

    #[test]
    fn a_node_that_does_not_match_its_map_is_told_how() {
        for (node, listen, expected) in [
            (None, &["0.0.0.0:1"][..], "set `cluster.node` to one of a, b"),
            (Some("c"), &["0.0.0.0:1"], "no node \"c\""),
            (None, &["192.0.2.1:1"], "gives node a 2 shards, but its config has 1"),
            (Some("b"), &["192.0.2.3:1"], "tcp://192.0.2.2:1 for shard 1, which does not listen"),
            (Some("b"), &["192.0.2.1:1"], "gives node a an address of this node's `listen`"),
            (None, &["192.0.2.1:2", "192.0.2.1:1"], "the order of the shards"),
        ] {
            let said = find(node, listen).unwrap_err().to_string();
            assert!(said.contains(expected), "{said}");
        }
    }
}
