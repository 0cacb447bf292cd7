//! Asking one node, or all of them, how they are.

use std::collections::HashMap;

use serde::Serialize;

use crate::{Client, Completion, Error, ErrorKind, NodeStatus, Operation};
use nvmerail_proto::config::Address;
use nvmerail_proto::limits::{BLOCK, CHUNK};
use nvmerail_proto::slots::SlotSet;
use nvmerail_proto::wire::Op;
use nvmerail_sys::host::ceiling::Hardware;

/// The reports of all nodes of a cluster.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Whether some node did not answer, or is degraded.
    pub degraded: bool,
    /// In the order of the map.
    pub nodes: Vec<NodeReport>,
}

/// One node in a [`ClusterStatus`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NodeReport {
    /// Its name in the map; empty for a node that is in no cluster.
    pub name: String,
    /// The slots of all its shards.
    pub slots: String,
    /// What it said, if one of its shards answered.
    pub status: Option<NodeStatus>,
    /// Why one of its shards did not.
    pub error: Option<String>,
}

fn parse(bytes: &[u8]) -> Result<NodeStatus, Error> {
    serde_json::from_slice(bytes).map_err(Error::unreadable)
}

impl Client {
    /// The report of the node that the client was pointed at, on its backend, workers and drives.
    pub fn status(&mut self) -> Result<NodeStatus, Error> {
        self.status_through(None)
    }

    /// The addresses at which it dials a shard.
    #[doc(hidden)]
    pub fn addresses_of(&self, shard: usize) -> Vec<Address> {
        self.routes.cluster.addresses(shard, 0)
    }

    #[doc(hidden)]
    pub fn hardware(&mut self, shard: usize) -> Result<Hardware, Error> {
        // Only the client knows which of the node's NICs a wildcard address has turned out to mean.
        let resolve = |address: &Address| address.resolve().ok()?.first().copied();
        let hosts: Vec<_> =
            self.addresses_of(shard).iter().filter_map(resolve).map(|peer| peer.ip().to_string()).collect();
        let (key, buffer) = (hosts.join(" "), self.staging(CHUNK)?);
        let operation =
            Operation { shard: Some(shard), ..Operation::new(Op::Hardware, key.as_bytes(), Some(buffer)) };
        self.call_staged(operation, |_, bytes| serde_json::from_slice(bytes).map_err(Error::unreadable))
    }

    #[doc(hidden)]
    pub fn status_through(&mut self, shard: Option<usize>) -> Result<NodeStatus, Error> {
        let operation = Operation { shard, ..Operation::new(Op::Status, b"", Some(self.staging(CHUNK)?)) };
        self.call_staged(operation, |_, bytes| parse(bytes))
    }

    /// The whole map by which a shard serves, as etcd has it.
    #[doc(hidden)]
    pub fn cluster_document(&mut self, shard: Option<usize>) -> Result<Vec<u8>, Error> {
        let operation = Operation { shard, ..Operation::new(Op::Cluster, b"", Some(self.staging(CHUNK)?)) };
        self.call_staged(operation, |_, bytes| Ok(bytes.to_vec()))
    }

    /// The report of every node. It asks all shards at once, and one that is down is no error.
    pub fn cluster_status(&mut self) -> Result<ClusterStatus, Error> {
        let map = self.map().clone();
        let ask = |(shard, buffer)| Operation {
            shard: Some(shard),
            ..Operation::new(Op::Status, b"", Some(buffer))
        };
        let questions = map.members().zip(self.buffers(map.members().count(), BLOCK)?).map(ask);
        let answers = self.call_all(questions);
        let read = |Completion { shard, buffer, result, .. }| match result {
            Err(error) if error.kind() == ErrorKind::BufferTooSmall => self.status_through(Some(shard)),
            other => other.and_then(|outcome| parse(&buffer.as_deref().unwrap_or_default()[..outcome.len])),
        };
        let answers: HashMap<_, _> = map.members().zip(answers.into_iter().map(read)).collect();

        let report = |name: &str| {
            let shards = map.shards_of(name);
            let slots =
                shards.iter().fold(SlotSet::default(), |all, &shard| all.with(&map.shards()[shard].slots));
            NodeReport {
                name: name.to_owned(),
                slots: slots.to_string(),
                status: shards.iter().find_map(|shard| answers[shard].as_ref().ok()).cloned(),
                error: shards.iter().find_map(|shard| answers[shard].as_ref().err()).map(Error::to_string),
            }
        };
        let mut nodes: Vec<_> = map.nodes().into_iter().map(report).collect();
        // The map of a node with one shard is not fetched, so only its status has its name.
        for node in &mut nodes {
            node.name =
                node.status.as_ref().and_then(|status| status.name.clone()).unwrap_or(node.name.clone());
        }
        let is_degraded =
            |node: &NodeReport| node.error.is_some() || node.status.as_ref().is_some_and(|own| own.degraded);
        Ok(ClusterStatus { degraded: nodes.iter().any(is_degraded), nodes })
    }
}
