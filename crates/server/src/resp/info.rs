//! INFO and CONFIG GET: one shard, in the terms that Redis clients and their tools look for.

use super::arguments::Arguments;
use super::output::Output;
use super::{Host, REDIS_VERSION, Refusal, cluster, glob, is};
use crate::{MAX_CONNECTIONS, Sink};
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::limits::{MAX_KEY, MAX_VALUE};
use nvmerail_proto::stats::{Activity, DriveStatus, NodeStatus, ShardStatus};

pub struct Report<'a> {
    pub host: &'a Host,
    pub sink: &'a dyn Sink,
    pub node: NodeStatus,
    pub port: u16,
}

impl Report<'_> {
    fn shard(&self) -> impl Iterator<Item = &ShardStatus> {
        self.node.shards.iter().filter(|shard| shard.number == self.host.assignment.number)
    }

    fn of_drives(&self, figure: fn(&DriveStatus) -> u64) -> u64 {
        self.shard().flat_map(|shard| &shard.drives).map(figure).sum()
    }

    fn of_workers(&self, figure: fn(&Activity) -> u64) -> u64 {
        self.shard().flat_map(|shard| &shard.workers).map(|worker| figure(&worker.activity)).sum()
    }

    fn policy(&self) -> &'static str {
        if self.node.when_full == WhenFull::Evict { "allkeys-lru" } else { "noeviction" }
    }

    fn max_clients(&self) -> u64 {
        self.of_workers(|_| MAX_CONNECTIONS as u64)
    }

    fn sections(&self) -> [(&'static str, String); 8] {
        let node = &self.node;
        let server = format!(
            "redis_version:{REDIS_VERSION} nvmerail_version:{} redis_mode:{} process_id:{} tcp_port:{} uptime_in_seconds:{}",
            node.version,
            cluster::mode(self.host),
            std::process::id(),
            self.port,
            node.uptime_s
        );
        let clients = format!(
            "connected_clients:{} blocked_clients:0 maxclients:{}",
            self.of_workers(|done| done.connections),
            self.max_clients()
        );
        let memory = format!(
            "used_memory:{} maxmemory:{} maxmemory_policy:{}",
            self.of_drives(|drive| drive.capacity_bytes - drive.free_bytes),
            self.of_drives(|drive| drive.capacity_bytes),
            self.policy()
        );
        let persistence =
            format!("loading:0 unavailable_drives:{}", self.of_drives(|drive| drive.error.is_some().into()));
        let stats = format!(
            "total_connections_received:{} total_commands_processed:{} keyspace_hits:{} keyspace_misses:{} \
             evicted_keys:{} expired_keys:{} checksum_errors:{}",
            self.of_workers(|done| done.opened_connections),
            self.of_workers(|done| done.redis_commands),
            self.of_workers(|done| done.gets.saturating_sub(done.misses)),
            self.of_workers(|done| done.misses),
            self.of_drives(|drive| drive.evictions),
            self.of_drives(|drive| drive.expirations),
            self.of_workers(|done| done.checksum_errors)
        );
        [
            ("Server", server),
            ("Clients", clients),
            ("Memory", memory),
            ("Persistence", persistence),
            ("Stats", stats),
            ("Replication", "role:master connected_slaves:0".to_owned()),
            ("Cluster", "cluster_enabled:1".to_owned()),
            ("Keyspace", self.keyspace()),
        ]
    }

    /// While the shard's own keys cannot be counted, it tells of all that its drives hold.
    fn keyspace(&self) -> String {
        let stored = self.of_drives(|drive| drive.keys);
        let keys = self.sink.key_count().unwrap_or(stored);
        let expiring = self.of_drives(|drive| drive.expiring_keys);
        let mean = self.of_drives(|drive| drive.expiring_keys * drive.mean_expiry_s) / expiring.max(1);
        let ttl = 1000 * mean.saturating_sub(self.sink.time().as_secs());
        match keys {
            0 => String::new(),
            // The drives count the keys of other shards' slots too.
            _ if keys != stored && expiring > 0 && self.shard().any(|shard| shard.member.is_some()) => {
                format!("db0:keys={keys}")
            }
            _ => format!("db0:keys={keys},expires={expiring},avg_ttl={ttl}"),
        }
    }

    pub fn info(&self, arguments: &Arguments, output: &mut Output) {
        let is_wanted = |name: &str| {
            let names_it = |word| [name, "all", "default", "everything"].iter().any(|name| is(word, name));
            arguments.count() == 1 || arguments.from(1).any(names_it)
        };
        let show = |(name, fields): (&str, String)| {
            fields.split_whitespace().fold(format!("# {name}\r\n"), |text, field| text + field + "\r\n")
        };
        let sections: Vec<_> =
            self.sections().into_iter().filter(|(name, _)| is_wanted(name)).map(show).collect();
        output.document(&sections.join("\r\n"));
    }

    pub fn config(&self, arguments: &Arguments, output: &mut Output) -> Result<(), Refusal> {
        if !is(&arguments[1], "get") || arguments.count() < 3 {
            return Err(Refusal::subcommand("CONFIG", &arguments[1]));
        }
        // A write is durable before its reply, as it is in Redis with these settings.
        let settings = [
            ("appendfsync", "always".to_owned()),
            ("appendonly", "yes".to_owned()),
            ("databases", "1".to_owned()),
            ("maxclients", self.max_clients().to_string()),
            ("maxmemory", self.of_drives(|drive| drive.capacity_bytes).to_string()),
            ("maxmemory-policy", self.policy().to_owned()),
            ("proto-max-bulk-len", MAX_VALUE.to_string()),
            ("save", String::new()),
            ("timeout", "0".to_owned()),
        ];
        if arguments.from(2).map(|pattern| pattern.len() + 1).sum::<usize>() > MAX_KEY {
            return Err(Refusal(format!(
                "ERR the patterns have at most {MAX_KEY} bytes in all; shorten them"
            )));
        }
        let patterns: Vec<_> = arguments.from(2).map(<[u8]>::to_ascii_lowercase).collect();
        let is_wanted = |name: &str| patterns.iter().any(|pattern| glob::matches(pattern, name.as_bytes()));
        let wanted: Vec<_> = settings.iter().filter(|(name, _)| is_wanted(name)).collect();
        output.map(wanted.len());
        wanted.into_iter().for_each(|(name, value)| _ = output.bulk(name).bulk(value));
        Ok(())
    }
}
