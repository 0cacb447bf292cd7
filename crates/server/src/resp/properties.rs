//! What holds for the parser, and for a whole session, whatever the bytes.

use proptest::collection::vec;
use proptest::prelude::*;

use super::arguments::Violation;
use super::fuzzing::{encode, redis};
use super::parser::{MAX_COMMAND, Parsed, Parser};

type Words = Vec<Vec<u8>>;

/// The commands of a stream that arrives in parts of `cut` bytes. A large value is put back in its place.
fn parse(stream: &[u8], cut: usize, is_authenticated: bool) -> (Vec<Words>, Option<Violation>) {
    let (mut parser, mut commands, mut at, mut value) = (Parser::default(), Vec::new(), 0, None);
    while at < stream.len() {
        let part = &stream[at..stream.len().min(at + cut)];
        let mut rest = part;
        let parsed = parser.parse(&mut rest, is_authenticated);
        at += part.len() - rest.len();
        match parsed {
            Err(violation) => return (commands, Some(violation)),
            Ok(Parsed::Incomplete) => assert!(rest.is_empty()),
            Ok(Parsed::Value(len)) => (value, at) = (stream.get(at..at + len), at + len),
            Ok(Parsed::Command) => {
                let mut words: Words = parser.arguments.from(0).map(<[u8]>::to_vec).collect();
                value.take().into_iter().for_each(|value| words[2] = value.to_vec());
                commands.push(words);
            }
        }
    }
    (commands, None)
}

fn commands() -> impl Strategy<Value = Vec<Words>> {
    let large = (4090..4100_usize, any::<u8>()).prop_map(|(len, byte)| vec![byte; len]);
    let word = prop_oneof![3 => vec(any::<u8>(), 0..20), 2 => Just(b"SeT".to_vec()), 1 => large];
    vec(vec(word, 1..6), 0..6)
}

proptest! {
    #[test]
    fn commands_read_back_however_the_stream_is_cut(commands in commands(), cut in 1..5000_usize) {
        let stream: Vec<_> = commands.iter().flat_map(|words| encode(words)).collect();
        prop_assert_eq!(parse(&stream, cut, true), (commands, None));
    }

    #[test]
    fn a_stream_that_is_cut_short_gives_only_its_whole_commands(commands in commands(), lost in 1..10_usize) {
        let stream: Vec<_> = commands.iter().flat_map(|words| encode(words)).collect();
        let whole = commands[..commands.len().saturating_sub(1)].to_vec();
        prop_assert_eq!(parse(&stream[..stream.len().saturating_sub(lost)], 64, true), (whole, None));
    }

    #[test]
    fn quoted_words_read_back(words in vec(vec(any::<u8>(), 0..12), 1..5)) {
        let quoted: Vec<_> = words.iter().map(|word| format!("\"{}\"", word.escape_ascii())).collect();
        prop_assert_eq!(parse(format!(" {}\r\n", quoted.join(" \t")).as_bytes(), 7, true), (vec![words], None));
    }

    #[test]
    fn any_bytes_mean_the_same_however_they_are_cut(text in "([*$][-0-3]{1,2}\r\n|[ab]{0,2}\r\n|[\r\n\"' \\\\\\x00])*", cut in 1..9_usize, is_authenticated: bool) {
        prop_assert_eq!(parse(text.as_bytes(), cut, is_authenticated), parse(text.as_bytes(), usize::MAX / 2, is_authenticated));
    }

    #[test]
    fn a_session_s_replies_depend_neither_on_cuts_nor_on_the_order_of_the_drives(bytes in vec(any::<u8>(), 0..400)) {
        // The target makes the comparison.
        redis(&bytes);
    }
}

#[test]
fn each_broken_frame_is_named() {
    let long = vec![b'a'; 70_000];
    for (stream, is_authenticated, said) in [
        (&b"*x\r\n"[..], true, "invalid multibulk length"),
        (b"*2147483648\r\n", true, "invalid multibulk length"),
        (b"*1\r\n:1\r\n", true, "expected '$'"),
        (b"*1\r\n$-1\r\n", true, "invalid bulk length"),
        (b"*1\r\n$536870913\r\n", true, "invalid bulk length"),
        (b"*1\r\n$1\r\nab\r\n", true, "expected CRLF"),
        (b"get \"a\"b\r\n", true, "unbalanced quotes"),
        (b"\x16\x03\x01\x00", true, "without TLS"),
        (&long, true, "too big inline request"),
        (b"*3\r\n$3\r\nset\r\n$1\r\na\r\n$99999\r\n", false, "before AUTH"),
    ] {
        let (_, violation) = parse(stream, 100, is_authenticated);
        assert!(violation.is_some_and(|Violation(rule)| rule.contains(said)), "{said}: {violation:?}");
    }
}

#[test]
fn little_is_kept_of_an_oversized_command_and_the_next_one_is_whole() {
    let (ping, many) = (vec![b"ping".to_vec()], vec![Vec::new(); MAX_COMMAND / 4 + 9]);
    let stream = [encode(&[b"echo".to_vec(), vec![1; MAX_COMMAND]]), encode(&many), encode(&ping)].concat();
    let (commands, violation) = parse(&stream, 1 << 16, true);
    assert!(
        violation.is_none()
            && commands[0].len() == 1
            && commands[1].len() < many.len()
            && commands[2] == ping
    );
}
