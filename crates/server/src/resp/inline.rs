//! Commands as people type them: one line of words, which may be quoted.

use super::arguments::{Arguments, Violation};

const UNBALANCED: Violation = Violation("unbalanced quotes in request");

pub fn split(mut line: &[u8], arguments: &mut Arguments) -> Result<(), Violation> {
    while let rest @ [_, ..] = line.trim_ascii_start() {
        let end = rest.iter().position(|byte| byte.is_ascii_whitespace() || b"'\"".contains(byte));
        let (bare, after) = rest.split_at(end.unwrap_or(rest.len()));
        arguments.extend(bare);
        line = match after {
            [mark @ (b'"' | b'\''), quoted @ ..] => unquote(quoted, *mark, arguments)?,
            _ => after,
        };
        arguments.end_one();
    }
    Ok(())
}

/// Returns what follows the closing mark.
fn unquote<'a>(mut text: &'a [u8], mark: u8, arguments: &mut Arguments) -> Result<&'a [u8], Violation> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16).and_then(|digit| u8::try_from(digit).ok());
    loop {
        let hex = match text {
            [b'\\', b'x', high, low, ..] if mark == b'"' => digit(high).zip(digit(low)),
            _ => None,
        };
        let byte;
        (byte, text) = match (text, hex) {
            (_, Some((high, low))) => (high << 4 | low, &text[4..]),
            ([b'\\', escaped, rest @ ..], _) if mark == b'"' || *escaped == mark => {
                (unescape(*escaped), rest)
            }
            ([closing, rest @ ..], _) if *closing == mark => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest).ok_or(UNBALANCED);
            }
            ([plain, rest @ ..], _) => (*plain, rest),
            ([], _) => return Err(UNBALANCED),
        };
        arguments.extend(&[byte]);
    }
}

fn unescape(letter: u8) -> u8 {
    match letter {
        b'a' => 7,
        b'b' => 8,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        other => other,
    }
}
