//! The slot map as Redis Cluster shows it. Each shard is a master with no replicas.

use std::net::SocketAddr;

use sha2::{Digest, Sha256};

use super::arguments::Arguments;
use super::output::Output;
use super::{Host, Refusal};
use nvmerail_proto::config::Address;
use nvmerail_proto::slots::{SLOTS, Slot};
use nvmerail_proto::text::hex;

/// A lone shard takes keys of any slots together, and says so to clients that would not try.
pub fn mode(host: &Host) -> &'static str {
    if host.assignment.map.shards().len() > 1 || host.assignment.version.is_some() {
        "cluster"
    } else {
        "standalone"
    }
}

/// The cluster as one client can reach it.
pub struct View<'a> {
    pub host: &'a Host,
    /// Our end of the client's connection.
    pub local: SocketAddr,
}

struct Member {
    shard: usize,
    id: String,
    host: String,
    port: u16,
}

impl View<'_> {
    /// `None` if the shard has no `redis://` address that this client could use.
    fn member(&self, shard: usize) -> Option<Member> {
        let (assignment, ip) = (&self.host.assignment, self.local.ip().to_canonical());
        let listed = &assignment.map.shards()[shard];
        let is_here = |address: &Address| address.is_wildcard() || address.ip() == Some(ip);
        let usable =
            |address: &&Address| !address.is_native() && (ip.is_loopback() || !address.is_loopback());
        let best = listed
            .addresses
            .iter()
            .filter(usable)
            .min_by_key(|address| (!is_here(address), address.port() != self.local.port()));
        let (host, port) = match best {
            Some(address) if address.is_wildcard() => (ip.to_string(), address.port()),
            Some(address) => (address.host().to_owned(), address.port()),
            None if shard == assignment.number => (ip.to_string(), self.local.port()),
            None => return None,
        };
        Some(Member { shard, id: hex(&Sha256::digest(format!("{}/{shard}", listed.node))[..20]), host, port })
    }

    pub fn redirect(&self, slot: Slot) -> Refusal {
        let shard = self.host.assignment.map.shard_for(slot);
        Refusal(match self.member(shard) {
            Some(Member { host, port, .. }) => format!("MOVED {slot} {host}:{port}"),
            None => format!(
                "CLUSTERDOWN slot {slot} belongs to shard {shard}, which has no redis:// address that this client \
                 can reach; give every shard one, in `listen` or `advertise`"
            ),
        })
    }

    pub fn cluster(&self, arguments: &Arguments, output: &mut Output) -> Result<(), Refusal> {
        let members =
            || Vec::from_iter(self.host.assignment.map.members().filter_map(|shard| self.member(shard)));
        match (&arguments[1].to_ascii_lowercase()[..], arguments.count()) {
            (b"keyslot", 3) => output.integer(Slot::of(&arguments[2]).0),
            (b"myid", 2) => {
                _ = output
                    .bulk(self.member(self.host.assignment.number).map(|own| own.id).unwrap_or_default())
            }
            (b"slots", 2) => self.slots(&members(), output),
            (b"shards", 2) => self.shards(&members(), output),
            (b"nodes", 2) => {
                output.document(&String::from_iter(members().iter().map(|member| self.node_line(member))))
            }
            (b"info", 2) => output.document(&self.info(&members())),
            _ => return Err(Refusal::subcommand("CLUSTER", &arguments[1])),
        }
        Ok(())
    }

    /// The first and the last slot of each.
    fn ranges(&self, member: &Member) -> Vec<[u16; 2]> {
        let own = self.host.assignment.map.ranges().iter().filter(|(_, shard)| *shard == member.shard);
        own.map(|(range, _)| [*range.start(), *range.end()]).collect()
    }

    fn slots(&self, members: &[Member], output: &mut Output) {
        let with_ranges = |member| self.ranges(member).into_iter().map(move |range| (range, member));
        let mut ranges: Vec<_> = members.iter().flat_map(with_ranges).collect();
        ranges.sort_by_key(|&(range, _)| range);
        output.array(ranges.len());
        for (range, member) in ranges {
            output.array(3);
            range.into_iter().for_each(|slot| output.integer(slot));
            output.array(4);
            output.bulk(&member.host).integer(member.port);
            output.bulk(&member.id).map(0);
        }
    }

    fn shards(&self, members: &[Member], output: &mut Output) {
        output.array(members.len());
        for member in members {
            let ends = self.ranges(member).into_flattened();
            output.map(2);
            output.bulk("slots").array(ends.len());
            ends.into_iter().for_each(|slot| output.integer(slot));
            output.bulk("nodes").array(1);
            output.map(7);
            output.bulk("id").bulk(&member.id).bulk("port").integer(member.port);
            output.bulk("ip").bulk(&member.host).bulk("endpoint").bulk(&member.host);
            output.bulk("role").bulk("master").bulk("replication-offset").integer(0);
            output.bulk("health").bulk("online");
        }
    }

    fn node_line(&self, member: &Member) -> String {
        let Member { shard, id, host, port } = member;
        let own = if *shard == self.host.assignment.number { "myself," } else { "" };
        let show = |[first, last]: [u16; 2]| {
            if first == last { format!(" {first}") } else { format!(" {first}-{last}") }
        };
        let slots: String = self.ranges(member).into_iter().map(show).collect();
        format!("{id} {host}:{port}@0 {own}master - 0 0 {} connected{slots}\n", shard + 1)
    }

    fn info(&self, members: &[Member]) -> String {
        let ranges = members.iter().flat_map(|member| self.ranges(member));
        let slots: usize = ranges.map(|[first, last]| usize::from(last - first) + 1).sum();
        let (state, size) = (if slots == SLOTS { "ok" } else { "fail" }, members.len());
        let (epoch, own_epoch) = (self.host.assignment.map.shards().len(), self.host.assignment.number + 1);
        format!(
            "cluster_state:{state}\r\ncluster_slots_assigned:{slots}\r\ncluster_slots_ok:{slots}\r\n\
             cluster_slots_pfail:0\r\ncluster_slots_fail:0\r\ncluster_known_nodes:{size}\r\ncluster_size:{size}\r\n\
             cluster_current_epoch:{epoch}\r\ncluster_my_epoch:{own_epoch}\r\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nvmerail_proto::config::ShardAssignment;

    #[test]
    fn a_client_is_sent_to_an_address_on_its_own_network_and_never_to_a_wildcard() {
        for (local, listed, expected) in [
            ("192.0.2.1:1", "tcp://192.0.2.1:2 redis://0.0.0.0:3", "MOVED 16383 192.0.2.1:3"),
            ("[::ffff:192.0.2.1]:1", "redis://[::]:3", "MOVED 16383 192.0.2.1:3"),
            ("192.0.2.1:1", "redis://127.0.0.1:2 redis://far:3", "MOVED 16383 far:3"),
            ("192.0.2.9:1", "redis://192.0.2.1:2 redis://192.0.2.9:3", "MOVED 16383 192.0.2.9:3"),
            ("[::1]:1", "redis://[::1]:2", "MOVED 16383 ::1:2"),
            (
                "192.0.2.1:1",
                "tcp://192.0.2.1:2 redis://127.0.0.1:3",
                "CLUSTERDOWN slot 16383 belongs to shard 1",
            ),
        ] {
            let addresses = listed.split(' ').map(|url| url.parse().unwrap()).collect();
            let host = Host {
                assignment: ShardAssignment::without_map([Vec::new(), addresses]).remove(0),
                settings: Default::default(),
            };
            let Refusal(said) = View { host: &host, local: local.parse().unwrap() }.redirect(Slot::LAST);
            assert!(said.starts_with(expected), "{said}");
        }
    }
}
