//! The cluster map: which shard serves which slots, and where clients reach it.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::error::BadValue;
use super::file::{from_toml, read_text};
use super::{Address, ConfigError};
use crate::limits::{CHUNK, MAX_SHARDS};
use crate::os_error::reading;
use crate::serde_as_text;
use crate::slots::{Slot, SlotSet};
use crate::text::{count, one_line};

const MAX_NAME: usize = 63;
const MAX_ADDRESSES: usize = 16;

/// Which shard serves which hash slots, and where clients reach it. A slot has at most one shard.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterMap {
    shards: Vec<MapShard>,
    /// In order, each with its shard.
    ranges: Vec<(RangeInclusive<u16>, usize)>,
    fingerprint: Fingerprint,
}

/// One shard of a [`ClusterMap`]. One that was removed keeps its number free, with no name, address or slot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MapShard {
    /// The name of its node. It is empty for a node that is in no cluster.
    pub node: String,
    /// Where clients reach it.
    pub addresses: Vec<Address>,
    #[doc(hidden)]
    pub slots: SlotSet,
    /// Those of its slots that have a copy elsewhere, and so outlast its failure.
    #[doc(hidden)]
    #[serde(skip_deserializing, skip_serializing_if = "SlotSet::is_empty")]
    pub backed: SlotSet,
    /// Whether it has failed or stopped, and others have taken over from it.
    #[doc(hidden)]
    #[serde(skip_deserializing, skip_serializing_if = "std::ops::Not::not")]
    pub is_away: bool,
}

/// Equal for maps that say the same, however their files are laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl std::str::FromStr for SlotSet {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fix = "write ranges within 0 to 16383, such as \"0-4095, 8192\"";
        Self::parse(text).ok_or_else(|| BadValue::new(text, "a set of slots", fix))
    }
}

serde_as_text!(SlotSet);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    shard: Vec<MapShard>,
}

/// A later release may say more about a shard than a file may.
#[derive(Deserialize)]
struct Received {
    node: String,
    addresses: Vec<Address>,
    slots: SlotSet,
    #[serde(default)]
    backed: SlotSet,
    #[serde(default)]
    is_away: bool,
}

/// Each message continues "the cluster map".
#[derive(Debug, thiserror::Error)]
enum InvalidMap {
    #[error("names a node {0:?}; use 1 to {MAX_NAME} letters, digits, dots, dashes and underscores")]
    NodeName(String),
    #[error("gives shard {number} {count} addresses; list 1 to {MAX_ADDRESSES}")]
    AddressCount { number: usize, count: usize },
    #[error(
        "gives shard {number} only redis:// addresses; add a tcp:// or rdma:// one, over which slots move"
    )]
    OnlyRedis { number: usize },
    #[error("has {0}; give the host and port that clients connect to")]
    Unreachable(Address),
    #[error("has {0} twice; give each shard addresses of its own")]
    DuplicateAddress(Address),
    #[error("has {0} shards; list 1 to {MAX_SHARDS}, each as a [[shard]]")]
    ShardCount(usize),
    #[error("gives slots {taken} to shard {number} and to an earlier one; give each slot once")]
    Overlap { taken: SlotSet, number: usize },
    #[error("gives slots {0} to no shard; add them to the `slots` of one")]
    Unassigned(SlotSet),
    #[error("is larger than 1 MiB; give the shards fewer or shorter addresses")]
    TooLarge,
}

impl ClusterMap {
    /// Reads and checks the map file of a cluster that has no etcd yet.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let unusable = |problem| ConfigError::Map { path: Some(path.to_owned()), problem };
        let text = read_text(path)
            .map_err(|cause| unusable(format!("cannot be read {}", reading(&cause, "check the path"))))?;
        let map = Self::checked(from_toml::<File>(&text, path, &[])?.shard);
        let whole = map.and_then(|map| match map.unassigned() {
            none if none.is_empty() => Ok(map),
            slots => Err(InvalidMap::Unassigned(slots)),
        });
        whole.map_err(|problem| unusable(problem.to_string()))
    }

    /// The map of a cluster's members.
    #[doc(hidden)]
    pub fn of_members(shards: Vec<MapShard>) -> Result<Self, ConfigError> {
        Self::checked(shards).map_err(|problem| ConfigError::Map { path: None, problem: problem.to_string() })
    }

    /// Whether it may name a node or a cluster.
    #[doc(hidden)]
    pub fn is_a_name(name: &str) -> bool {
        (1..=MAX_NAME).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
    }

    /// The map of a node that is in no cluster, given the addresses of each of its shards.
    #[doc(hidden)]
    pub fn own(shards: impl IntoIterator<Item = Vec<Address>>) -> Self {
        let unnamed = shards.into_iter().map(|addresses| (String::new(), addresses));
        Self::new(share_out(unnamed.collect())).expect("a config has 1 to 64 shards")
    }

    fn checked(shards: Vec<MapShard>) -> Result<Self, InvalidMap> {
        let mut seen = HashSet::new();
        let members = shards.iter().enumerate().filter(|(_, shard)| **shard != MapShard::default());
        for (number, MapShard { node, addresses, .. }) in members {
            if !Self::is_a_name(node) {
                return Err(InvalidMap::NodeName(node.clone()));
            }
            if !(1..=MAX_ADDRESSES).contains(&addresses.len()) {
                return Err(InvalidMap::AddressCount { number, count: addresses.len() });
            }
            if !addresses.iter().any(Address::is_native) {
                return Err(InvalidMap::OnlyRedis { number });
            }
            for address in addresses {
                if address.is_wildcard() || address.port() == 0 {
                    return Err(InvalidMap::Unreachable(address.clone()));
                }
                if !seen.insert(address) {
                    return Err(InvalidMap::DuplicateAddress(address.clone()));
                }
            }
        }
        Self::new(shards)
    }

    fn new(shards: Vec<MapShard>) -> Result<Self, InvalidMap> {
        if !(1..=MAX_SHARDS).contains(&shards.len()) {
            return Err(InvalidMap::ShardCount(shards.len()));
        }
        let (mut free, mut ranges) = (SlotSet::all(), Vec::new());
        for (number, MapShard { slots, .. }) in shards.iter().enumerate() {
            let taken = slots.without(&free);
            if !taken.is_empty() {
                return Err(InvalidMap::Overlap { taken, number });
            }
            free = free.without(slots);
            ranges.extend(slots.ranges().into_iter().map(|range| (range, number)));
        }
        ranges.sort_by_key(|(range, _)| *range.start());
        let mut map = Self { shards, ranges, fingerprint: Fingerprint::default() };
        let encoded = map.encode();
        if encoded.len() > CHUNK {
            return Err(InvalidMap::TooLarge);
        }
        map.fingerprint = Fingerprint(xxhash_rust::xxh3::xxh3_64(&encoded));
        Ok(map)
    }

    /// Its shards. A shard's number is its place here.
    pub fn shards(&self) -> &[MapShard] {
        &self.shards
    }

    /// The number of the shard that serves a key. If none does yet, it is one that can say so.
    #[inline]
    pub fn shard_of(&self, key: impl AsRef<[u8]>) -> usize {
        if self.shards.len() == 1 { 0 } else { self.shard_for(Slot::of(key.as_ref())) }
    }

    #[doc(hidden)]
    #[inline]
    pub fn shard_for(&self, slot: Slot) -> usize {
        self.owner_of(slot).or_else(|| self.members().next()).unwrap_or(0)
    }

    /// A hash tag that puts a key in this shard, if it has any slot.
    #[doc(hidden)]
    pub fn tag_for(&self, shard: usize) -> Option<String> {
        let slots = Some(&self.shards[shard].slots).filter(|slots| !slots.is_empty())?;
        (0_u64..).map(|number| format!("{{{number}}}")).find(|tag| slots.contains(Slot::of(tag.as_bytes())))
    }

    #[doc(hidden)]
    #[inline]
    pub fn owner_of(&self, slot: Slot) -> Option<usize> {
        self.range_of(slot).map(|(_, shard)| *shard)
    }

    #[doc(hidden)]
    #[inline]
    pub fn range_of(&self, Slot(slot): Slot) -> Option<&(RangeInclusive<u16>, usize)> {
        let place = self.ranges.partition_point(|(range, _)| *range.end() < slot);
        self.ranges.get(place).filter(|(range, _)| *range.start() <= slot)
    }

    #[doc(hidden)]
    pub fn has_backup(&self, slot: Slot) -> bool {
        self.owner_of(slot).is_some_and(|owner| self.shards[owner].backed.contains(slot))
    }

    #[doc(hidden)]
    pub fn unassigned(&self) -> SlotSet {
        self.shards.iter().fold(SlotSet::all(), |free, shard| free.without(&shard.slots))
    }

    /// The numbers of the shards that have not been removed.
    #[doc(hidden)]
    pub fn members(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.shards.len()).filter(|&number| self.shards[number] != MapShard::default())
    }

    /// The names of its nodes, in the order in which they first appear.
    pub fn nodes(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        self.members()
            .map(|number| self.shards[number].node.as_str())
            .filter(|node| seen.insert(*node))
            .collect()
    }

    /// The numbers of a node's shards, in the order of its config.
    #[doc(hidden)]
    pub fn shards_of(&self, node: &str) -> Vec<usize> {
        (0..self.shards.len()).filter(|&number| self.shards[number].node == node).collect()
    }

    /// The first thing in which `other` differs, in words.
    #[doc(hidden)]
    pub fn difference(&self, other: &Self) -> String {
        if other.shards[0].node.is_empty() {
            return "it is in no cluster".to_owned();
        }
        if self.shards.len() != other.shards.len() {
            return format!("it has {}, not {}", count(other.shards.len(), "shard"), self.shards.len());
        }
        let describe = |shard: &MapShard| {
            let addresses: Vec<_> = shard.addresses.iter().map(ToString::to_string).collect();
            [format!("slots {}", shard.slots), format!("node {}", shard.node), addresses.join(" and ")]
        };
        let pairs = self.shards.iter().zip(&other.shards).enumerate().flat_map(|(number, (own, theirs))| {
            describe(own).into_iter().zip(describe(theirs)).map(move |(own, theirs)| (number, own, theirs))
        });
        pairs.into_iter().find(|(_, own, theirs)| own != theirs).map_or_else(
            || "it is of another cluster".to_owned(),
            |(number, own, theirs)| format!("it gives shard {number} {theirs}, not {own}"),
        )
    }

    #[doc(hidden)]
    pub fn ranges(&self) -> &[(RangeInclusive<u16>, usize)] {
        &self.ranges
    }

    #[doc(hidden)]
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// The payload of a reply to MAP.
    #[doc(hidden)]
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(&self.shards).expect("a map holds only text")
    }

    /// The fingerprint is that of the bytes, so it is the sender's even if they say more than we know.
    #[doc(hidden)]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let received: Vec<Received> = serde_json::from_slice(bytes).ok()?;
        let shard = |Received { node, addresses, slots, backed, is_away }| MapShard {
            node: one_line(&node),
            addresses,
            slots,
            backed,
            is_away,
        };
        let map = Self::new(received.into_iter().map(shard).collect()).ok()?;
        Some(Self { fingerprint: Fingerprint(xxhash_rust::xxh3::xxh3_64(bytes)), ..map })
    }
}

impl MapShard {
    /// The slots that it serves, in order.
    pub fn slots(&self) -> Vec<RangeInclusive<u16>> {
        self.slots.ranges()
    }
}

fn share_out(shards: Vec<(String, Vec<Address>)>) -> Vec<MapShard> {
    let count = shards.len();
    let shard = |(number, (node, addresses))| MapShard {
        node,
        addresses,
        slots: SlotSet::share(number, count),
        ..MapShard::default()
    };
    shards.into_iter().enumerate().map(shard).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::placement::{KeyHash, Placement};

    fn pairs(shards: usize) -> ClusterMap {
        let shard = |n: usize| (format!("n{}", n / 2), vec![format!("tcp://h{n}").parse().unwrap()]);
        ClusterMap::of_members(share_out((0..shards).map(shard).collect())).unwrap()
    }

    fn text_of(map: &ClusterMap) -> String {
        let table = |MapShard { node, addresses, slots, .. }: &MapShard| {
            format!("[[shard]]\nnode = \"{node}\"\naddresses = [\"{}\"]\nslots = \"{slots}\"\n", addresses[0])
        };
        map.shards().iter().map(table).collect()
    }

    fn load(text: &str) -> Result<ClusterMap, ConfigError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        ClusterMap::load(&file)
    }

    #[test]
    fn no_drive_of_the_reference_shape_gets_5_percent_over_its_share_of_a_million_keys() {
        let (map, placement) = (pairs(8), Placement::new(vec![1 << 30; 8]));
        let namings: [fn(u64) -> Vec<u8>; 4] = [
            |n| n.to_string().into_bytes(),
            |n| format!("models/llama/layer-{}/block-{:08}.bin", n % 80, n / 80).into_bytes(),
            |n| (n << 20).to_be_bytes().to_vec(),
            |n| format!("{:032x}", fastrand::Rng::with_seed(n).u128(..)).into_bytes(),
        ];
        for naming in namings {
            let mut counts = [[0_u32; 8]; 8];
            for key in (0..1_000_000).map(naming) {
                counts[map.shard_of(&key)][placement.position_of(KeyHash::of(&key))] += 1;
            }
            let fullest = f64::from(*counts.as_flattened().iter().max().unwrap()) / (1_000_000.0 / 64.0);
            println!("the fullest drive holds {fullest:.3} of its share");
            assert!(fullest < 1.05, "{counts:?}");
        }
    }

    #[test]
    fn each_mistake_in_a_map_is_named() {
        let good = text_of(&pairs(2));
        for (from, to, expected) in [
            ("0-8191", "0-8190", "slots 8191 to no shard"),
            ("0-8191", "0-8200", "slots 8192-8200 to shard 1 and to an earlier one"),
            ("0-8191", "0-99999", "line 4: \"0-99999\" is not a set of slots"),
            ("h1:", "h0:", "tcp://h0:7400 twice"),
            ("tcp://h1", "redis://h1", "shard 1 only redis:// addresses"),
            ("h1:", "0.0.0.0:", "that clients connect to"),
            ("h1:7400", "h1:0", "that clients connect to"),
            ("\"tcp://h1:7400\"", "", "shard 1 0 addresses"),
            ("\"n0\"", "\"n\\n0\"", "names a node \"n\\n0\""),
            ("addresses", "adresses", "did you mean `addresses`"),
            (&good, "", "has 0 shards"),
        ] {
            let said = load(&good.replace(from, to)).unwrap_err().to_string();
            assert!(said.contains(expected), "{said}");
        }
    }

    #[test]
    fn the_fingerprint_follows_the_meaning_and_not_the_layout() {
        let (map, print) = (pairs(2), |text: &str| load(text).unwrap().fingerprint());
        let text = text_of(&map);
        let resaved = format!("\u{feff}{}", text.replace('\n', "\r\n").replace("tcp://h0:7400", "TCP://H0"));
        assert_eq!(print(&resaved.replace("0-8191", "100 - 8191,0-99")), map.fingerprint());
        assert_ne!(print(&text.replace("8191", "8190").replace("8192", "8191")), map.fingerprint());
    }

    #[test]
    fn a_received_map_may_say_more_than_this_release_knows() {
        let newer = String::from_utf8(pairs(2).encode()).unwrap().replace("\"node\"", "\"rack\":1,\"node\"");
        assert_eq!(ClusterMap::decode(newer.as_bytes()).unwrap().shards(), pairs(2).shards());
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn a_balanced_map_is_even_and_reads_back(shards in prop_oneof![1..20_usize, Just(MAX_SHARDS)]) {
            let map = pairs(shards);
            let mut counts = vec![0; shards];
            (0..=Slot::LAST.0).for_each(|slot| counts[map.owner_of(Slot(slot)).unwrap()] += 1);
            prop_assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1);
            prop_assert_eq!(ClusterMap::decode(&map.encode()), Some(map.clone()));
            prop_assert_eq!(load(&text_of(&map)).unwrap(), map);
        }
    }
}
