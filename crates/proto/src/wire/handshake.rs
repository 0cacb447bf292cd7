//! Opening a connection: hello, challenge, proof, welcome. Each side proves that it has the token.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Frame, Head, Kind, Malformed, Timestamp, WorkerId};
use crate::config::{Fingerprint, MapVersion, ShardAssignment, Token};
use crate::limits::{MAX_SLOT_RANGES, narrow};

const MAGIC: [u8; 8] = *b"nvmerail";
const PROTOCOL: u16 = 1;
const ANY_WORKER: u16 = u16::MAX;
/// In a hello's flags: the client would dial again in the node's traffic class.
const ADOPTS_CLASS: u16 = 1;
/// The refusal that asks it to.
const OTHER_CLASS: u16 = 5;

/// The size of a hello and of a challenge. Both fit in rdma_cm's private data.
pub const GREETING: usize = 48;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Hello {
    magic: [u8; 8],
    oldest_protocol: U16,
    newest_protocol: U16,
    worker: U16,
    flags: U16,
    nonce: [u8; 32],
}

impl Hello {
    pub fn new(worker: Option<u16>, nonce: [u8; 32]) -> Self {
        Self {
            magic: MAGIC,
            oldest_protocol: PROTOCOL.into(),
            newest_protocol: PROTOCOL.into(),
            worker: worker.unwrap_or(ANY_WORKER).into(),
            flags: 0.into(),
            nonce,
        }
    }

    pub fn adopting_class(self) -> Self {
        Self { flags: ADOPTS_CLASS.into(), ..self }
    }

    pub fn adopts_class(&self) -> bool {
        self.flags.get() & ADOPTS_CLASS != 0
    }

    /// Ignores what follows, because private data may arrive padded.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let (hello, _) = Self::read_from_prefix(bytes).map_err(|_| Refusal::Protocol)?;
        let spoken = hello.oldest_protocol.get()..=hello.newest_protocol.get();
        (hello.magic == MAGIC && spoken.contains(&PROTOCOL)).then_some(hello).ok_or(Refusal::Protocol)
    }

    /// Whether these first bytes could still become a hello.
    pub fn could_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, expected)| byte == expected)
    }

    pub fn worker(&self) -> Option<WorkerId> {
        Some(self.worker.get()).filter(|&worker| worker != ANY_WORKER).map(|worker| WorkerId(worker.into()))
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error, PartialEq, Eq)]
pub enum Refusal {
    #[error("the node speaks another version of the protocol; upgrade the older side")]
    Protocol = 1,
    #[error("the node has no such worker; `nvmerail status` lists them")]
    NoSuchWorker = 2,
    #[error(
        "the node has no room for another connection; close some, try again, or give the node more memory"
    )]
    Busy = 3,
    #[error("the hello did not reach the node in time; check the client and the network")]
    Late = 4,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Challenge {
    magic: [u8; 8],
    protocol: U16,
    refusal: U16,
    wants_token: U16,
    traffic_class: U16,
    nonce: [u8; 32],
}

impl Challenge {
    pub fn new(wants_token: bool, nonce: [u8; 32]) -> Self {
        Self {
            magic: MAGIC,
            protocol: PROTOCOL.into(),
            refusal: 0.into(),
            wants_token: u16::from(wants_token).into(),
            traffic_class: 0.into(),
            nonce,
        }
    }

    pub fn refusing(refusal: Refusal) -> Self {
        Self { refusal: (refusal as u16).into(), ..Self::new(false, [0; 32]) }
    }

    /// Only for a client that [adopts](Hello::adopts_class) it.
    pub fn asking_for_class(class: u8) -> Self {
        Self {
            refusal: OTHER_CLASS.into(),
            traffic_class: u16::from(class).into(),
            ..Self::new(false, [0; 32])
        }
    }

    /// The traffic class that the node wants to be dialled again in.
    pub fn wanted_class(&self) -> Option<u8> {
        self.traffic_class.get().try_into().ok().filter(|_| self.refusal == OTHER_CLASS)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let challenge = Self::read_from_prefix(bytes).ok().map(|(challenge, _)| challenge);
        let challenge = challenge.filter(|challenge| challenge.magic == MAGIC);
        challenge.ok_or(Malformed("what listens there is not an nvmerail node"))
    }

    pub fn refusal(&self) -> Option<Refusal> {
        match self.refusal.get() {
            0 if self.protocol == PROTOCOL => None,
            2 => Some(Refusal::NoSuchWorker),
            3 => Some(Refusal::Busy),
            4 => Some(Refusal::Late),
            _ => Some(Refusal::Protocol),
        }
    }

    pub fn wants_token(&self) -> bool {
        self.wants_token != 0
    }
}

/// Both greetings under the token. Each side's proof adds its role, so neither can be replayed.
#[derive(Clone)]
pub struct Transcript(Hmac<Sha256>);

impl Transcript {
    pub fn new(token: Option<&Token>, hello: &Hello, challenge: &Challenge) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(token.map_or(&[], Token::secret));
        let mac = mac.expect("HMAC takes a key of any length");
        Self(mac.chain_update(hello.as_bytes()).chain_update(challenge.as_bytes()))
    }

    fn signed_by(&self, role: &str) -> Hmac<Sha256> {
        self.0.clone().chain_update(role)
    }

    pub fn proof(&self) -> Head {
        Head::new(Kind::Proof, &[&self.signed_by("client").finalize().into_bytes()], 0)
    }

    pub fn accepts(&self, proof: &Frame<'_>) -> bool {
        proof.kind == Kind::Proof && self.signed_by("client").verify_slice(proof.message).is_ok()
    }

    pub fn welcome(
        &self,
        WorkerId(worker): WorkerId,
        workers: usize,
        credits: usize,
        assignment: &ShardAssignment,
        clock: Timestamp,
    ) -> Head {
        // One range would say that there is no other shard.
        let least = assignment.map.shards().len().min(2);
        let ranges =
            Some(assignment.map.ranges()).filter(|all| (least..=MAX_SLOT_RANGES).contains(&all.len()));
        let ranges = ranges.unwrap_or_default();
        let version = assignment
            .version
            .map(|MapVersion { cluster, epoch }| [&cluster[..], &epoch.to_le_bytes()].concat());
        let fields =
            [worker, workers, credits, assignment.number, ranges.len()].map(|field| U16::new(narrow(field)));
        let ranges =
            ranges.iter().map(|(range, shard)| [*range.start(), *range.end(), narrow(*shard)].map(U16::new));
        let (ranges, map) = (ranges.collect::<Vec<_>>(), U64::new(assignment.map.fingerprint().0));
        let proof = self.signed_by("node").finalize().into_bytes();
        Head::new(
            Kind::Welcome,
            &[
                &proof,
                fields.as_bytes(),
                ranges.as_bytes(),
                map.as_bytes(),
                &clock.encode(),
                &version.unwrap_or_default(),
            ],
            0,
        )
    }

    pub fn read_welcome(&self, frame: &Frame<'_>) -> Result<Welcome, Malformed> {
        let bad = Malformed("bad welcome");
        let (proof, rest) = frame.message.split_at_checked(32).ok_or(bad)?;
        let (fields, rest) = <[U16; 5]>::read_from_prefix(rest).map_err(|_| bad)?;
        let [worker, workers, credits, shard, ranges] = fields.map(|field| usize::from(field.get()));
        // The ranges are for clients that know the shards' addresses already. MAP has them too.
        let (map, rest) = U64::read_from_prefix(rest.get(6 * ranges..).ok_or(bad)?).map_err(|_| bad)?;
        if frame.kind != Kind::Welcome || worker >= workers || credits == 0 {
            return Err(bad);
        }
        let proven = self.signed_by("node").verify_slice(proof);
        proven.map_err(|_| Malformed("the node could not prove that it has the token"))?;
        let (clock, rest) = rest.split_at_checked(size_of::<Timestamp>()).unwrap_or_default();
        let version = rest.split_first_chunk().and_then(|(&cluster, rest)| {
            Some(MapVersion { cluster, epoch: u64::from_le_bytes(*rest.first_chunk()?) })
        });
        Ok(Welcome {
            version,
            worker: WorkerId(worker),
            workers,
            credits,
            shard,
            is_alone: ranges == 1,
            map: Fingerprint(map.get()),
            clock: Timestamp::decode(clock),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The worker that serves this connection.
    pub worker: WorkerId,
    pub workers: usize,
    /// The requests that the client may have in flight.
    pub credits: usize,
    pub shard: usize,
    /// Whether this shard has every slot.
    pub is_alone: bool,
    pub map: Fingerprint,
    /// `None` from a node that is in no cluster.
    pub version: Option<MapVersion>,
    /// The node's clock at the hello. A node that sends none takes no notice of deadlines.
    pub clock: Option<Timestamp>,
}
