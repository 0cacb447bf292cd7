//! Property tests of every encoder and decoder of the protocol.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use zerocopy::IntoBytes;

use super::*;
use crate::checksum::MAX_BLOCKS;
use crate::config::{ShardAssignment, Token};
use crate::fuzz_input::assert_reaches;
use crate::limits::{BLOCK, CHUNK, MAX_KEY, MAX_SLOT_RANGES, MAX_VALUE};

const PREFIX: usize = 16;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![4 => vec(any::<u8>(), 0..=most.min(40)), 1 => vec(any::<u8>(), 0..=most), 1 => vec(any::<u8>(), most)]
}

fn kind() -> impl Strategy<Value = Kind> {
    use Kind::{Credit, Data, Denied, Goodbye, Proof, Pull, Renew, Reply, Request, Welcome};
    select(&[Proof, Welcome, Denied, Request, Reply, Pull, Data, Credit, Goodbye, Renew][..])
}

fn payload_len() -> impl Strategy<Value = usize> {
    prop_oneof![0..=MAX_INLINE, 0..=CHUNK, select(&[0, MAX_INLINE, MAX_INLINE + 1, CHUNK][..])]
}

/// A frame as it travels: the head, then the payload if it is small.
fn sent(head: &Head, payload_len: usize) -> Vec<u8> {
    let inline = if payload_len <= MAX_INLINE { payload_len } else { 0 };
    head.bytes().iter().copied().chain((0..=u8::MAX).cycle().take(inline)).collect()
}

fn parsed(bytes: &[u8]) -> Frame<'_> {
    Frame::parse(bytes).unwrap().unwrap()
}

/// The frame with its message cut to each shorter length, as if under a right CRC.
fn cuts<'a>(frame: &Frame<'a>) -> impl Iterator<Item = Frame<'a>> {
    (0..frame.message.len()).map(|len| Frame { message: &frame.message[..len], ..*frame })
}

fn flips(bytes: &[u8], span: std::ops::Range<usize>) -> impl Iterator<Item = Vec<u8>> {
    (8 * span.start..8 * span.end).map(|bit| {
        let mut flipped = bytes.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        flipped
    })
}

prop_compose! {
    fn retention()(kind in 0..4_usize, time in 0..1_u64 << 63, is_pinned: bool, only in 0..16_u8) -> Retention {
        let expiries = [Expiry::Never, Expiry::After(std::time::Duration::from_millis(time)), Expiry::of(Some(time)), Expiry::Keep];
        Retention { expiry: expiries[kind], is_pinned, only: ExpiryCondition(only) }
    }
}

prop_compose! {
    /// With no key and no digests, which it could only borrow.
    fn request()(
        op in select(&[
            Op::Unknown, Op::Get, Op::Put, Op::Delete, Op::Stat, Op::List,
            Op::Status, Op::Replace, Op::Map, Op::Probe, Op::Hardware, Op::Touch, Op::GetPartList, Op::PutPartList,
            Op::PutUpload, Op::Feed, Op::Copy, Op::Cluster, Op::Resize, Op::Confirm, Op::Expire,
        ][..]),
        condition in prop_oneof![
            Just(Condition::Always),
            Just(Condition::IfAbsent),
            Just(Condition::IfPresent),
            any::<u64>().prop_map(|version| Condition::IfVersion(Version(version))),
        ],
        length in prop_oneof![payload_len().prop_map(|len| len as u64), any::<u64>()],
        (id, offset, capacity, address, key) in any::<(u32, u64, u32, u64, u32)>(),
        retention in prop_oneof![Just(Retention::default()), retention()],
    ) -> Request<'static> {
        let (id, capacity, remote) = (RequestId(id), capacity as usize, Remote { address, key });
        Request { id, op, condition, retention, key: &[], offset, length, capacity, remote, has_segments: false, digests: &[] }
    }
}

prop_compose! {
    /// With no text, which it could only borrow.
    fn reply()(
        status in select(&[
            Status::Ok, Status::NotFound, Status::ConditionFailed, Status::BufferTooSmall,
            Status::OutOfRange, Status::Invalid, Status::Full, Status::Corrupt, Status::Unavailable,
            Status::Io, Status::OutcomeUnknown, Status::Moved, Status::InParts, Status::ReadOnly, Status::TokenWithdrawn,
        ][..]),
        version in proptest::option::of((1..=u64::MAX).prop_map(Version)),
        (id, more, size, places) in any::<(u32, bool, u64, [u32; 3])>(),
        len in payload_len(),
        crcs in vec(any::<u32>(), 0..=MAX_BLOCKS),
    ) -> Reply<'static> {
        let [offset, first_block, drive] = places.map(|place| place as usize);
        let piece = Piece { offset, len, first_block, crcs: crcs.into_iter().collect() };
        Reply { id: RequestId(id), status, more, version, size, piece, drive, text: &[] }
    }
}

prop_compose! {
    fn welcome()(
        workers in 1..=0xffff_usize, credits in 1..=0xffff_usize, [worker, shard] in any::<[Index; 2]>(), shards in 1..5_usize,
    ) -> (Welcome, ShardAssignment) {
        let assignment = ShardAssignment::without_map(vec![Vec::new(); shards]).remove(shard.index(shards));
        let (worker, is_alone, map) = (WorkerId(worker.index(workers)), shards == 1, assignment.map.fingerprint());
        (Welcome { worker, workers, credits, shard: assignment.number, is_alone, map, version: None, clock: Some(fuzzing::any_time()) }, assignment)
    }
}

fn transcript(token: &[u8], [hello, challenge]: [[u8; 32]; 2]) -> Transcript {
    Transcript::new(Some(&Token::new(token)), &Hello::new(None, hello), &Challenge::new(true, challenge))
}

proptest! {
    #[test]
    fn a_frame_reads_back_whatever_follows_it(
        kind in kind(), message in bytes(MAX_HEAD - PREFIX), len in payload_len(), next in bytes(40),
    ) {
        let (front, back) = message.split_at(message.len() / 2);
        let bytes = sent(&Head::new(kind, &[front, back], len), len);
        let stream = [&bytes[..], &next].concat();
        let frame = parsed(&stream);
        prop_assert_eq!((frame.kind, frame.message, frame.payload_len), (kind, &message[..], len));
        prop_assert_eq!((frame.inline, frame.parsed_len()), (&bytes[PREFIX + message.len()..], bytes.len()));
    }

    #[test]
    fn a_frame_cut_anywhere_waits_for_the_rest(kind in kind(), message in bytes(200), len in payload_len()) {
        let bytes = sent(&Head::new(kind, &[&message], len), len);
        for cut in 0..bytes.len() {
            prop_assert!(matches!(Frame::parse(&bytes[..cut]), Ok(None)), "cut at {cut}");
        }
    }

    #[test]
    fn a_frame_with_any_checked_bit_flipped_is_refused(kind in kind(), message in bytes(64), len in payload_len()) {
        // With enough behind it that a longer length cannot leave the parser waiting.
        let mut stream = sent(&Head::new(kind, &[&message], len), len);
        stream.resize(MAX_HEAD + MAX_INLINE, 0);
        for flipped in flips(&stream, 4..PREFIX + message.len()) {
            prop_assert!(Frame::parse(&flipped).is_err());
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_has_arrived(
        message_len in prop_oneof![Just(3185), 3185..=u16::MAX], len in prop_oneof![Just(CHUNK + 1), CHUNK + 1..1 << 32],
    ) {
        let mut long = Head::new(Kind::Request, &[], 0).bytes().to_vec();
        long[10..12].copy_from_slice(&message_len.to_le_bytes());
        prop_assert!(Frame::parse(&long).is_err());
        prop_assert!(Frame::parse(Head::new(Kind::Data, &[], len).bytes()).is_err());
    }

    #[test]
    fn receives_can_be_granted_after_the_crc_is_taken(message in bytes(40), receives: u32) {
        let mut head = Head::new(Kind::Credit, &[&message], 0);
        head.grant(receives);
        prop_assert_eq!(parsed(head.bytes()).receives, receives);
    }

    #[test]
    fn a_request_reads_back(request in request(), key in bytes(MAX_KEY), digests in bytes(4 * MAX_VALUE / CHUNK)) {
        let request = Request { key: &key, digests: digests.as_chunks().0, ..request };
        let bytes = sent(&request.encode(), request.inline_len());
        prop_assert_eq!(Request::decode(&parsed(&bytes)), Ok(request));
    }

    #[test]
    fn a_request_cut_before_the_end_of_its_key_is_refused(request in request(), key in bytes(MAX_KEY)) {
        let bytes = sent(&Request { key: &key, ..request }.encode(), request.inline_len());
        prop_assert!(cuts(&parsed(&bytes)).all(|cut| Request::decode(&cut).is_err()));
    }

    #[test]
    fn a_request_with_the_wrong_payload_is_refused(request in request(), payload_len in payload_len()) {
        let bytes = sent(&request.encode(), request.inline_len());
        let decoded = Request::decode(&Frame { payload_len, ..parsed(&bytes) });
        prop_assert_eq!(decoded.is_ok(), payload_len == request.inline_len());
    }

    #[test]
    fn a_reply_reads_back_with_up_to_3000_bytes_of_its_text(reply in reply(), text in bytes(4000)) {
        let bytes = sent(&Reply { text: &text, ..reply }.encode(), reply.piece.len);
        let expected = Reply { text: &text[..text.len().min(3000)], ..reply };
        prop_assert_eq!(Reply::decode(&parsed(&bytes)), Ok(expected));
    }

    #[test]
    fn a_reply_cut_before_the_end_of_its_crcs_is_refused(reply in reply()) {
        let bytes = sent(&reply.encode(), reply.piece.len);
        prop_assert!(cuts(&parsed(&bytes)).all(|cut| Reply::decode(&cut).is_err()));
    }

    #[test]
    fn a_piece_matches_its_payload_but_no_flipped_or_shorter_one(
        len in prop_oneof![1..64_usize, 1..3 * BLOCK, Just(BLOCK)], seed: u64, place: Index,
    ) {
        let mut payload = vec![0; len];
        fastrand::Rng::with_seed(seed).fill(&mut payload);
        let (piece, bit) = (Piece::of(0, &payload), place.index(8 * len));
        prop_assert!(piece.matches(&payload) && !piece.matches(&payload[..bit / 8]));
        payload[bit / 8] ^= 1 << (bit % 8);
        prop_assert!(!piece.matches(&payload));
    }

    #[test]
    fn a_transfer_reads_back_only_whole(
        kind in select(&[Kind::Pull, Kind::Data][..]), id: u32, offset in 0..MAX_VALUE, len in payload_len(),
    ) {
        let transfer = Transfer { id: RequestId(id), offset, len };
        let bytes = sent(&transfer.encode(kind), if kind == Kind::Data { len } else { 0 });
        let frame = parsed(&bytes);
        prop_assert_eq!(Transfer::decode(&frame), Ok(transfer));
        prop_assert!(cuts(&frame).all(|cut| Transfer::decode(&cut).is_err()));
        let wrong_payload = Frame { payload_len: frame.payload_len + 1, ..frame };
        prop_assert!(Transfer::decode(&wrong_payload).is_err());
    }

    #[test]
    fn a_listing_reads_back_only_if_cut_between_keys(keys in vec((bytes(300), any::<u64>(), any::<u32>()), 0..5)) {
        let all: Vec<_> =
            keys.iter().map(|(key, version, size)| Listed { key, version: Version(*version), size: *size }).collect();
        let (mut bytes, mut ends) = (Vec::new(), vec![0]);
        for listed in &all {
            listed.encode(&mut bytes);
            ends.push(ends[ends.len() - 1] + Listed::encoded_len(listed.key.len()));
        }
        prop_assert_eq!(ends[all.len()], bytes.len());
        for cut in 0..=bytes.len() {
            let whole = ends.binary_search(&cut).ok().map(|count| all[..count].to_vec());
            prop_assert_eq!(Listed::decode_all(&bytes[..cut]).ok(), whole);
        }
    }

    #[test]
    fn a_hello_reads_back_only_whole(worker in proptest::option::of(0..u16::MAX), nonce: [u8; 32], padding in bytes(8)) {
        let hello = Hello::new(worker, nonce);
        let bytes = [hello.as_bytes(), &padding].concat();
        let decoded = Hello::decode(&bytes).unwrap();
        prop_assert_eq!((decoded.as_bytes(), decoded.worker()), (hello.as_bytes(), worker.map(|number| WorkerId(number.into()))));
        for cut in 0..GREETING {
            prop_assert!(Hello::decode(&bytes[..cut]).is_err() && Hello::could_start_with(&bytes[..cut]));
        }
        for flipped in flips(&bytes, 0..8) {
            prop_assert!(Hello::decode(&flipped).is_err() && !Hello::could_start_with(&flipped));
        }
    }

    #[test]
    fn a_challenge_reads_back_only_whole(
        refusal in proptest::option::of(select(&[Refusal::Protocol, Refusal::NoSuchWorker, Refusal::Busy, Refusal::Late][..])),
        wants_token: bool, nonce: [u8; 32], padding in bytes(8),
    ) {
        let challenge = refusal.map_or(Challenge::new(wants_token, nonce), Challenge::refusing);
        let bytes = [challenge.as_bytes(), &padding].concat();
        let decoded = Challenge::decode(&bytes).unwrap();
        prop_assert_eq!(decoded.as_bytes(), challenge.as_bytes());
        prop_assert_eq!((decoded.refusal(), decoded.wants_token()), (refusal, wants_token && refusal.is_none()));
        prop_assert!((0..GREETING).all(|cut| Challenge::decode(&bytes[..cut]).is_err()));
        prop_assert!(flips(&bytes, 0..8).all(|flipped| Challenge::decode(&flipped).is_err()));
    }

    #[test]
    fn a_proof_is_accepted_only_whole_and_unchanged(token in bytes(100), nonces: [[u8; 32]; 2]) {
        let transcript = transcript(&token, nonces);
        let proof = transcript.proof();
        let frame = parsed(proof.bytes());
        prop_assert!(transcript.accepts(&frame));
        prop_assert!(cuts(&frame).all(|cut| !transcript.accepts(&cut)));
        for message in flips(frame.message, 0..32) {
            let flipped = Frame { message: &message, ..frame };
            prop_assert!(!transcript.accepts(&flipped));
        }
    }

    #[test]
    fn a_welcome_reads_back_only_with_its_proof_and_fields(
        (welcome, assignment) in welcome(), token in bytes(100), nonces: [[u8; 32]; 2],
    ) {
        let transcript = transcript(&token, nonces);
        let head = transcript.welcome(welcome.worker, welcome.workers, welcome.credits, &assignment, fuzzing::any_time());
        let frame = parsed(head.bytes());
        prop_assert_eq!(transcript.read_welcome(&frame), Ok(welcome));
        prop_assert!(cuts(&frame).all(|cut| !transcript.read_welcome(&cut).is_ok_and(|read| read.clock.is_some())));
        for message in flips(frame.message, 0..32) {
            let flipped = Frame { message: &message, ..frame };
            prop_assert!(transcript.read_welcome(&flipped).is_err());
        }
    }

    #[test]
    fn a_proof_serves_no_other_token_nonce_or_role(token in bytes(40), nonces: [[u8; 32]; 2]) {
        let own = transcript(&token, nonces);
        let (proof, welcome) = (own.proof(), own.welcome(WorkerId(0), 1, 1, &ShardAssignment::alone(), fuzzing::any_time()));
        let (proof, welcome) = (parsed(proof.bytes()), parsed(welcome.bytes()));
        let [hello, challenge] = nonces;
        for other in [
            transcript(&[&token[..], b"x"].concat(), nonces),
            transcript(&token, [hello.map(|byte| !byte), challenge]),
            transcript(&token, [hello, challenge.map(|byte| !byte)]),
        ] {
            prop_assert!(!other.accepts(&proof) && other.read_welcome(&welcome).is_err());
        }
        let reflected = Frame { message: &welcome.message[..32], ..proof };
        prop_assert!(!own.accepts(&reflected));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn whatever_decodes_encodes_back(input in vec(any::<u8>(), 0..256)) {
        fuzzing::wire(&input);
    }
}

#[test]
fn the_largest_map_fits_in_a_welcome() {
    let assignment = ShardAssignment::without_map(vec![Vec::new(); MAX_SLOT_RANGES]).remove(511);
    let transcript = transcript(b"", [[0; 32]; 2]);
    let welcome = transcript
        .read_welcome(&parsed(
            transcript.welcome(WorkerId(0), 1, 1, &assignment, fuzzing::any_time()).bytes(),
        ))
        .unwrap();
    assert_eq!((welcome.shard, welcome.map), (511, assignment.map.fingerprint()));
}

#[test]
fn the_fuzz_target_gets_through_every_decoder() {
    let stages = [
        "hello",
        "challenge",
        "frame",
        "proof",
        "welcome",
        "request",
        "reply",
        "transfer",
        "renewal",
        "listing",
    ];
    assert_reaches(fuzzing::wire, 10_000, &stages);
}
