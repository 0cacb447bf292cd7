//! Commands out of a stream of bytes, however it is cut. The client may be unauthenticated.

use super::arguments::{Arguments, Excess, SMALL_COMMAND, Violation};
use super::catalogue::{self, Spec};
use super::{Refusal, inline};
use nvmerail_proto::limits::{MAX_VALUE, narrow};
use nvmerail_proto::wire::MAX_INLINE;

/// The most that is kept of one command. A SET's large value is not kept.
pub const MAX_COMMAND: usize = 4 << 20;
const MAX_LINE: usize = 64 << 10;

const BAD_COUNT: Violation = Violation("invalid multibulk length");
const BAD_LENGTH: Violation = Violation("invalid bulk length");
const NOT_BULK: Violation = Violation("expected '$' before each argument");
const NO_LINE_END: Violation = Violation("expected CRLF after an argument; check its length");
const LONG_LINE: Violation = Violation("too big inline request");
const BINARY: Violation = Violation("this port speaks the Redis protocol, without TLS; check the address");
const LARGE_BEFORE_AUTH: Violation = Violation("a command before AUTH is too large; send the password first");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed {
    /// All input has been taken.
    Incomplete,
    Command,
    /// A SET's value of this size follows, which the caller takes from the stream. It stands as an
    /// empty argument, and the rest of the command comes after it.
    Value(usize),
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Line,
    /// With the bytes that are still to come.
    Argument(usize),
    LineEnd(&'static [u8]),
}

#[derive(Default)]
pub struct Parser {
    /// Those of the last command, until the next call.
    pub arguments: Arguments,
    state: State,
    line: Vec<u8>,
    /// The arguments of the command that have not ended yet.
    missing: usize,
}

impl Parser {
    /// Takes from the start of `input`. Nothing may follow an error.
    pub fn parse(&mut self, input: &mut &[u8], is_authenticated: bool) -> Result<Parsed, Violation> {
        if self.missing == 0 {
            self.arguments.clear();
        }
        while let Some(&next) = input.first() {
            match self.state {
                State::Line => {
                    if !self.take_line(input, is_authenticated)? {
                        break;
                    }
                    let parsed = if self.missing == 0 {
                        self.begin_command()
                    } else {
                        self.begin_argument(is_authenticated)
                    };
                    self.line.clear();
                    if parsed != Ok(Parsed::Incomplete) {
                        return parsed;
                    }
                }
                State::Argument(left) => {
                    let part = input.split_off(..left.min(input.len())).unwrap_or_default();
                    self.arguments.extend(part);
                    self.state = if part.len() < left {
                        State::Argument(left - part.len())
                    } else {
                        State::LineEnd(b"\r\n")
                    };
                }
                State::LineEnd(expected) => {
                    let rest = expected.strip_prefix(&[next]).ok_or(NO_LINE_END)?;
                    (*input, self.state) = (&input[1..], State::LineEnd(rest));
                    if rest.is_empty() {
                        self.arguments.end_one();
                        (self.state, self.missing) = (State::Line, self.missing - 1);
                        if self.missing == 0 {
                            return Ok(Parsed::Command);
                        }
                    }
                }
            }
        }
        Ok(Parsed::Incomplete)
    }

    pub fn memory(&self) -> usize {
        self.arguments.memory() + self.line.capacity()
    }

    /// Lets go of the last command. One that is still coming is then passed over, and must be refused.
    pub fn drop_command(&mut self) {
        self.arguments = Arguments::default();
        self.arguments.excess = (self.missing > 0).then_some(Excess::OverBudget);
        self.line.shrink_to_fit();
    }

    /// Returns whether the line is whole.
    fn take_line(&mut self, input: &mut &[u8], is_authenticated: bool) -> Result<bool, Violation> {
        let space = if is_authenticated { MAX_LINE } else { SMALL_COMMAND } - self.line.len();
        let allowed = &input[..space.min(input.len())];
        let end = allowed.iter().position(|byte| matches!(byte, b'\n' | 0));
        self.line.extend_from_slice(&allowed[..end.unwrap_or(allowed.len())]);
        *input = &input[end.map_or(allowed.len(), |end| end + 1)..];
        match end.map(|end| allowed[end]) {
            Some(0) => Err(BINARY),
            None if allowed.len() == space => Err(LONG_LINE),
            found => Ok(found.is_some()),
        }
    }

    fn number_in_line(&self) -> Option<i64> {
        integer(self.line[1..].strip_suffix(b"\r")?).ok()
    }

    fn begin_command(&mut self) -> Result<Parsed, Violation> {
        if self.line.first() == Some(&b'*') {
            let count = self.number_in_line().filter(|&count| count <= i32::MAX.into()).ok_or(BAD_COUNT)?;
            self.missing = narrow(count.max(0));
            return Ok(Parsed::Incomplete);
        }
        inline::split(&self.line, &mut self.arguments)?;
        Ok(if self.arguments.count() > 0 { Parsed::Command } else { Parsed::Incomplete })
    }

    fn begin_argument(&mut self, is_authenticated: bool) -> Result<Parsed, Violation> {
        if self.line.first() != Some(&b'$') {
            return Err(NOT_BULK);
        }
        let len = self.number_in_line().and_then(|len| usize::try_from(len).ok());
        let len = len.filter(|&len| len <= MAX_VALUE).ok_or(BAD_LENGTH)?;
        let arguments = &mut self.arguments;
        if !is_authenticated && arguments.footprint() + len > SMALL_COMMAND {
            return Err(LARGE_BEFORE_AUTH);
        }
        if is_authenticated
            && len > MAX_INLINE
            && arguments.excess.is_none()
            && arguments.from(0).next().and_then(catalogue::find).and_then(Spec::value_place)
                == Some(arguments.count())
        {
            self.state = State::LineEnd(b"\r\n");
            return Ok(Parsed::Value(len));
        }
        if arguments.footprint() + len > MAX_COMMAND {
            arguments.excess = Some(Excess::OverLimit);
        }
        self.state = State::Argument(len);
        Ok(Parsed::Incomplete)
    }
}

/// Only in its one plain spelling: no plus sign, and no zeros in front.
pub fn integer(word: &[u8]) -> Result<i64, Refusal> {
    let is_plain = matches!(word, [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
    let number = str::from_utf8(word).ok().and_then(|text| text.parse().ok()).filter(|_| is_plain);
    number.ok_or_else(|| Refusal::new("ERR value is not an integer or out of range"))
}
