//! The body of the `wire` fuzz target: whatever a decoder accepts must encode back to the same bytes.

use zerocopy::IntoBytes;

use super::{
    Challenge, Frame, GREETING, Head, Hello, Kind, Listed, MAX_HEAD, MAX_INLINE, Op, Renewal, Reply, Request,
    Status, Timestamp, Transcript, Transfer, WorkerId,
};
use crate::checksum::crc32c;
use crate::config::ShardAssignment;
use crate::fuzz_input::Input;
use crate::limits::{CHUNK, narrow};

const PREFIX: usize = 16;

/// Returns the names of the decoders that accepted something, to show how deep the input got.
pub fn wire(bytes: &[u8]) -> Vec<&'static str> {
    let (mut input, mut reached) = (Input(bytes), Vec::new());
    match input.below(4) {
        0 => check_all(input.0, &mut reached),
        1 => {
            let mut greeting = Hello::new(None, [0; 32]).as_bytes().to_vec();
            input.patch(&mut greeting);
            check_all(&greeting, &mut reached);
        }
        _ => {
            let mut stream = Vec::new();
            for _ in 0..=input.below(4) {
                push_frame(&mut input, &mut stream);
            }
            check_all(&stream, &mut reached);
        }
    }
    reached
}

pub fn any_time() -> Timestamp {
    Timestamp::from_u64(7).unwrap()
}

fn transcript() -> Transcript {
    Transcript::new(None, &Hello::new(None, [1; 32]), &Challenge::new(false, [2; 32]))
}

/// A frame with a right CRC, and perhaps a right proof, around fields that may be anything.
fn push_frame(input: &mut Input<'_>, stream: &mut Vec<u8>) {
    let kind: u16 = narrow(if input.one_in(16) { input.number(16) } else { 1 + input.below(10) as u64 });
    let mut message = match input.below(8) {
        0 => transcript().proof().bytes()[PREFIX..].to_vec(),
        1 => transcript().welcome(WorkerId(0), 1, 1, &ShardAssignment::alone(), any_time()).bytes()[PREFIX..]
            .to_vec(),
        2 => vec![0; 12],
        3 => vec![0; input.below(MAX_HEAD + 1)],
        4 | 5 => vec![0; input.below(128)],
        _ => input.bytes(255).to_vec(),
    };
    if input.one_in(2) {
        let fields = message.len().min(64);
        input.patch(&mut message[..fields]);
    }
    let payload_len: u32 = if input.one_in(2) { narrow(input.number(32)) } else { 0 };
    let message_len: u16 = narrow(message.len());
    let checked =
        [&kind.to_le_bytes()[..], &message_len.to_le_bytes(), &payload_len.to_le_bytes(), &message].concat();
    stream.extend([input.array(), crc32c(&checked).to_le_bytes()].as_flattened());
    stream.extend(checked);
    if payload_len as usize <= MAX_INLINE {
        stream.resize(stream.len() + payload_len as usize, input.byte());
    }
}

/// Every decoder gets every message, since none may rely on its caller to look at the kind.
fn check_all(mut bytes: &[u8], reached: &mut Vec<&'static str>) {
    reached.extend([check_hello(bytes), check_challenge(bytes), check_listing(bytes)].into_iter().flatten());
    while let Ok(Some(frame)) = Frame::parse(bytes) {
        let used;
        (used, bytes) = bytes.split_at(frame.parsed_len());
        check_frame(&frame, used);
        reached.push("frame");
        let checks = [check_request, check_reply, check_transfer, check_renewal, check_proof, check_welcome];
        reached.extend(checks.iter().filter_map(|check| check(&frame)));
        reached.extend(check_listing(frame.message));
    }
}

fn check_frame(frame: &Frame<'_>, used: &[u8]) {
    assert!(frame.payload_len <= CHUNK);
    assert_eq!(frame.inline.len(), if frame.has_bulk() { 0 } else { frame.payload_len });
    let head = Head::new(frame.kind, &[frame.message], frame.payload_len);
    assert_eq!([&head.bytes()[4..], frame.inline].concat(), used[4..]);
    assert!(matches!(Frame::parse(&used[..used.len() - 1]), Ok(None)), "a frame ended early");
}

fn assert_encodes(head: &Head, message: &[u8], frame: &Frame<'_>) {
    assert_eq!(&head.bytes()[PREFIX..], message);
    assert_eq!(head.bytes()[PREFIX - 4..PREFIX], narrow::<u32, _>(frame.payload_len).to_le_bytes());
}

fn check_request(frame: &Frame<'_>) -> Option<&'static str> {
    let request = Request::decode(frame).ok()?;
    if let Ok(segments) = super::Segment::of_request(&request, frame) {
        let located = super::Segment::locate(segments, request.capacity, MAX_INLINE);
        assert_eq!(located.map(|(_, len)| len).sum::<usize>(), MAX_INLINE);
    }
    if let Some(list) = crate::parts::PartList::decode(frame.inline) {
        assert!(list.encode() == frame.inline && u64::from(list.parts()) <= list.size);
    }
    // The decoder may forget only an unknown operation, an unused version and part of a digest.
    let mut expected = frame.message.to_vec();
    if request.op == Op::Unknown {
        expected[4] &= 128;
    }
    if expected[5] != 2 {
        expected[8..16].fill(0);
    }
    expected.truncate(expected.len() - (expected.len() - 48 - request.key.len()) % 4);
    assert_encodes(&request.encode(), &expected, frame);
    Some("request")
}

fn check_reply(frame: &Frame<'_>) -> Option<&'static str> {
    let reply = Reply::decode(frame).ok()?;
    // Only an unknown status, the spelling of `more` and the end of an overlong text may be lost.
    let mut expected = frame.message.to_vec();
    if reply.status == Status::OutcomeUnknown {
        expected[4..6].copy_from_slice(&[10, 0]);
    }
    expected[6] = expected[6].min(1);
    expected.truncate(expected.len() - reply.text.len().saturating_sub(3000));
    assert_encodes(&reply.encode(), &expected, frame);

    if reply.piece.matches(frame.inline) && !frame.inline.is_empty() {
        let mut damaged = frame.inline.to_vec();
        damaged[frame.inline.len() - 1] ^= 1;
        assert!(!reply.piece.matches(&damaged), "the CRCs leave part of a payload unchecked");
    }
    Some("reply")
}

fn check_transfer(frame: &Frame<'_>) -> Option<&'static str> {
    let transfer = Transfer::decode(frame).ok()?;
    assert!(transfer.len <= CHUNK);
    assert_encodes(&transfer.encode(frame.kind), frame.message, frame);
    Some("transfer")
}

fn check_renewal(frame: &Frame<'_>) -> Option<&'static str> {
    assert_encodes(&Renewal::decode(frame).ok()?.encode(), frame.message, frame);
    Some("renewal")
}

fn check_proof(frame: &Frame<'_>) -> Option<&'static str> {
    let transcript = transcript();
    let is_right = frame.kind == Kind::Proof && *frame.message == transcript.proof().bytes()[PREFIX..];
    assert_eq!(transcript.accepts(frame), is_right);
    is_right.then_some("proof")
}

fn check_welcome(frame: &Frame<'_>) -> Option<&'static str> {
    let transcript = transcript();
    let welcome = transcript.read_welcome(frame).ok()?;
    assert!(frame.kind == Kind::Welcome && welcome.worker.0 < welcome.workers && welcome.credits > 0);
    let again = transcript.welcome(
        welcome.worker,
        welcome.workers,
        welcome.credits,
        &ShardAssignment::alone(),
        any_time(),
    );
    assert_eq!(again.bytes()[PREFIX..][..38], frame.message[..38]);
    assert_eq!(welcome.shard, usize::from(field(frame.message, 38)));
    assert!(
        frame.message[42 + 6 * usize::from(field(frame.message, 40))..]
            .starts_with(&welcome.map.0.to_le_bytes())
    );
    Some("welcome")
}

fn check_listing(bytes: &[u8]) -> Option<&'static str> {
    let all = Listed::decode_all(bytes).ok()?;
    let mut again = Vec::new();
    all.iter().for_each(|listed| listed.encode(&mut again));
    assert_eq!(again, bytes);
    (!all.is_empty()).then_some("listing")
}

fn field(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn check_hello(bytes: &[u8]) -> Option<&'static str> {
    let hello = Hello::decode(bytes).ok()?;
    assert_eq!(hello.as_bytes(), &bytes[..GREETING]);
    assert!(bytes.starts_with(b"nvmerail") && (field(bytes, 8)..=field(bytes, 10)).contains(&1));
    assert!((0..=GREETING).all(|len| Hello::could_start_with(&bytes[..len])));
    assert_eq!(hello.worker().map_or(0xffff, |worker| worker.0), usize::from(field(bytes, 12)));
    Some("hello")
}

fn check_challenge(bytes: &[u8]) -> Option<&'static str> {
    let challenge = Challenge::decode(bytes).ok()?;
    assert_eq!(challenge.as_bytes(), &bytes[..GREETING]);
    assert!(bytes.starts_with(b"nvmerail"));
    assert_eq!(challenge.refusal().is_none(), (field(bytes, 8), field(bytes, 10)) == (1, 0));
    assert_eq!(challenge.wants_token(), field(bytes, 12) != 0);
    Some("challenge")
}
