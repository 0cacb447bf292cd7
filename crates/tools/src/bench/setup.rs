//! What a benchmark runs against, as it was before the first run.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use nvmerail_client::ClusterStatus;
use nvmerail_proto::stats::{NodeStatus, ShardStatus, WorkerStatus};
use nvmerail_proto::text::{count, one_line};

#[derive(Serialize)]
pub struct Setup {
    /// The URL, or `local`.
    pub target: String,
    /// `None` where the workers make their own load.
    pub threads: Option<usize>,
    pub nics: Vec<String>,
    /// The one at that URL.
    pub node: NodeStatus,
    /// Present if the cluster has more than one node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterStatus>,
}

impl Setup {
    fn nodes(&self) -> Vec<&NodeStatus> {
        match &self.cluster {
            Some(cluster) => cluster.nodes.iter().filter_map(|node| node.status.as_ref()).collect(),
            None => vec![&self.node],
        }
    }

    /// Over all that the workers did in between, for any client.
    pub fn busy_us_per_op_since(&self, before: &Self) -> Option<f64> {
        let sums = |setup: &Self| {
            let mut workers = setup.nodes().into_iter().flat_map(NodeStatus::workers);
            workers.try_fold((0, 0), |(busy, ops), WorkerStatus { activity: done, .. }| {
                let own = done.gets + done.puts + done.deletes;
                (done.busy_ns > 0 || own == 0).then_some((busy + done.busy_ns, ops + own))
            })
        };
        let ((busy, ops), (busy_before, ops_before)) = (sums(self)?, sums(before)?);
        let ops = ops.checked_sub(ops_before).filter(|&ops| ops > 0)?;
        Some(busy.checked_sub(busy_before)? as f64 / 1000.0 / ops as f64)
    }

    /// In the order of their numbers, each with the name of its node.
    pub fn shards(&self) -> Vec<(&ShardStatus, Option<&str>)> {
        let nodes = self.nodes().into_iter();
        let shards = nodes.flat_map(|node| node.shards.iter().map(|shard| (shard, node.name.as_deref())));
        shards.sorted_by_key(|(shard, _)| shard.number).collect()
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "target     {}", self.target)?;
        if let Some(threads) = self.threads {
            let nics = self.nics.iter().map(|nic| format!(", NIC {}", one_line(nic)));
            writeln!(f, "client     {}{}", count(threads, "thread"), nics.collect::<String>())?;
        }
        describe_nodes(&self.nodes(), f)
    }
}

/// The lines that say what nodes run on, and what they fell back to.
pub fn describe_nodes(nodes: &[&NodeStatus], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let distinct = |words: &mut dyn Iterator<Item = String>| one_line(&words.sorted().dedup().join("; "));
    let workers = || nodes.iter().flat_map(|node| node.workers());
    let backends = distinct(&mut nodes.iter().map(|node| node.backend.to_string()));
    writeln!(f, "backend    {backends} ({})", distinct(&mut workers().map(|worker| worker.io.clone())))?;
    let mut pages = workers().map(|worker| format!("{} ({})", worker.pages, worker.pages.describe()));
    writeln!(f, "pages      {}", distinct(&mut pages))?;

    let shards = nodes.iter().map(|node| node.shards.len()).sum::<usize>();
    match (nodes.len(), shards) {
        (1, 1) => write!(f, "node       ")?,
        (1, _) => write!(f, "node       {shards} shards, ")?,
        (nodes, _) => write!(f, "cluster    {nodes} nodes, {shards} shards, ")?,
    }
    let drives = count(nodes.iter().flat_map(|node| node.drives()).count(), "drive");
    let verify = distinct(&mut nodes.iter().map(|node| node.verify.to_string()));
    writeln!(f, "{}, {drives}, verify = {verify}", count(workers().count(), "worker"))?;
    for node in nodes {
        let name = node.name.as_ref().filter(|_| nodes.len() > 1);
        for note in &node.notes {
            writeln!(f, "note       {}", one_line(&name.into_iter().chain([note]).join(": ")))?;
        }
    }
    Ok(())
}
