//! A fuzz target for a whole session.
//!
//! One stream is served twice: whole and with every request answered at once, and then cut up, with
//! requests answered late and out of order. Both must give the same replies, and those must be RESP.

mod model;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::model::Model;
use super::catalogue::COMMANDS;
use super::client::Client;
use super::output::USUAL_BACKLOG;
use super::session::RespSession;
use super::{Host, RedisSettings};
use crate::{ClientInfo, ConnectionId};
use nvmerail_proto::config::{Scheme, ShardAssignment, Token};
use nvmerail_proto::fuzz_input::Input;
use nvmerail_proto::wire::MAX_INLINE;

const WORDS: [&str; 24] = [
    "a", "b", "{a}c", "error", "", "nx", "xx", "ex", "0", "1", "-1", "3", "auth", "default", "secret",
    "match", "*", "count", "get", "info", "slots", "nodes", "setname", "docs",
];

pub fn encode(words: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words {
        bytes.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
    }
    bytes
}

fn command(input: &mut Input<'_>) -> Vec<u8> {
    let among = if input.one_in(3) { COMMANDS.len() } else { 6 };
    let mut words = vec![COMMANDS[input.below(among)].name.as_bytes().to_vec()];
    for _ in 0..(1 + input.below(5)) % 5 {
        words.push(match input.below(8) {
            0..4 => WORDS[input.below(4)].into(),
            4 => vec![input.byte() | 1; MAX_INLINE + 40 * input.below(256)],
            5 => input.bytes(24).to_vec(),
            _ => WORDS[input.below(WORDS.len())].into(),
        });
    }
    let mut bytes = match input.below(32) {
        30 => [words.join(&b' '), b"\r\n".to_vec()].concat(),
        31 => input.bytes(255).to_vec(),
        _ => encode(&words),
    };
    if input.one_in(32) {
        input.patch(&mut bytes);
    }
    bytes
}

/// Returns the replies, and whether the last of them had to be broken off.
fn serve(mut stream: &[u8], host: &Host, mut chance: Option<fastrand::Rng>) -> (Vec<u8>, bool) {
    let address = ([127, 0, 0, 1], 1).into();
    let mut session = RespSession::new(ConnectionId(0), Client::new(address, address, host));
    let info = Arc::into_inner(ClientInfo::new(Scheme::Redis, Some(address))).unwrap();
    // It has the same id and age in both runs.
    session.client.info =
        Arc::new(ClientInfo { id: 1, opened_at: Instant::now() + Duration::from_secs(86_400), ..info });
    let (mut model, mut replies, mut is_broken) = (Model::new(&host.assignment), Vec::new(), false);
    let mut up_to = |most: usize| {
        chance.as_mut().map_or(most, |chance| {
            if chance.bool() { chance.usize(..=most.min(9)) } else { chance.usize(..=most) }
        })
    };
    for _ in 0..1_000_000 {
        let mut read = |into: &mut [u8]| {
            let part = stream.split_off(..up_to(stream.len().min(into.len()))).unwrap();
            into[..part.len()].copy_from_slice(part);
            Ok(part.len())
        };
        match session.open_upload() {
            Some(upload) => {
                let count = read(upload.unfilled()).unwrap();
                upload.note_filled(count, &mut model);
            }
            None => _ = session.input.fill(0, read).unwrap(),
        }
        session.input.is_last = stream.is_empty();
        session.advance(host, USUAL_BACKLOG, &mut model);
        is_broken |= session.close_cause.take().is_some_and(|why| why.contains("had begun"));
        if session.is_finished() {
            session.end(&mut model);
            model.assert_all_is_back();
            return (replies, is_broken);
        }
        model.answer_some(&mut session, &mut up_to);
        let write = |parts: &[std::io::IoSlice<'_>]| {
            let count = up_to(parts.iter().map(|part| part.len()).sum());
            replies.extend(parts.iter().flat_map(|part| part.iter()).take(count));
            Ok(count)
        };
        session.output.write(write).unwrap();
    }
    panic!("the session is stuck");
}

/// What follows one whole reply.
fn skip_reply(bytes: &[u8]) -> Option<&[u8]> {
    let end = bytes.iter().position(|&byte| byte == b'\n')?;
    let (line, rest) = (str::from_utf8(bytes[..end].strip_suffix(b"\r")?).ok()?, &bytes[end + 1..]);
    let skip_several = |count: usize| (0..count).try_fold(rest, |rest, _| skip_reply(rest));
    match line.split_at_checked(1)? {
        ("+" | "-", text) => (!text.contains('\r')).then_some(rest),
        ("_", "") | ("$", "-1") => Some(rest),
        (":", number) => number.parse::<i64>().ok().map(|_| rest),
        ("$" | "=", len) => rest.get(len.parse::<usize>().ok()?..)?.strip_prefix(b"\r\n"),
        ("*" | "~", len) => skip_several(len.parse().ok()?),
        ("%", len) => skip_several(2 * len.parse::<usize>().ok()?),
        _ => None,
    }
}

/// Returns the stages that the input reached.
pub fn redis(bytes: &[u8]) -> Vec<&'static str> {
    let (mut input, mut stream) = (Input(bytes), Vec::new());
    let shard = || vec!["redis://127.0.0.1:2".parse().unwrap()];
    let assignment = if input.one_in(4) {
        ShardAssignment::without_map([shard(), shard()]).remove(1)
    } else {
        ShardAssignment::alone()
    };
    let host =
        Host { assignment, settings: RedisSettings { allows_flush: true, ..RedisSettings::default() } };
    if input.one_in(8) {
        host.settings.passwords.replace(&Token::new("secret"), Some(&Token::new("default")));
    }
    let chance = fastrand::Rng::with_seed(u16::from_le_bytes(input.array()).into());
    while !input.is_empty() && stream.len() < 1 << 17 {
        let (first, is_a_transaction) = (command(&mut input), input.one_in(8));
        let second = if is_a_transaction && input.one_in(2) { command(&mut input) } else { Vec::new() };
        let [multi, exec] =
            [&b"multi\r\n"[..], b"exec\r\n"].map(|line| if is_a_transaction { line } else { b"" });
        stream.extend([multi, &first, &second, exec].concat());
    }
    let (replies, is_broken) = serve(&stream, &host, None);
    let has = |replies: &[u8], text: &str| replies.windows(text.len()).any(|found| found == text.as_bytes());
    let (again, _) = serve(&stream, &host, Some(chance));
    assert!(replies == again, "{}", stream.escape_ascii());
    let mut rest = &replies[..];
    while !rest.is_empty() && !is_broken {
        rest = skip_reply(rest).unwrap_or_else(|| panic!("this is no reply: {}", rest.escape_ascii()));
    }
    let marks = [
        "+OK",
        "$-1",
        "-MOVED",
        "-CROSSSLOT",
        "-NOAUTH",
        "Protocol error",
        "-ERR syntax",
        "-ERR planted",
        "+QUEUED",
        "-EXECABORT",
    ];
    let stages = [(is_broken, "broken off"), (replies.len() > MAX_INLINE && has(&replies, "+OK"), "large")];
    let marks = marks.into_iter().map(|mark| (has(&replies, mark), mark));
    marks.chain(stages).filter_map(|(is_reached, stage)| is_reached.then_some(stage)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use nvmerail_proto::fuzz_input::assert_reaches;

    #[test]
    fn random_inputs_reach_every_stage() {
        let stages = [
            "+OK",
            "$-1",
            "-MOVED",
            "-CROSSSLOT",
            "-NOAUTH",
            "Protocol error",
            "-ERR planted",
            "+QUEUED",
            "-EXECABORT",
            "broken off",
            "large",
        ];
        assert_reaches(redis, 5000, &stages);
    }
}
