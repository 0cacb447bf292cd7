//! `redis://`: a subset of the Redis protocol, turned into the worker's own requests. See `docs/redis.md`.
//!
//! ```text
//! socket -> input -> parser -> plan -> requests -> worker -> pipeline -> output -> socket
//! ```
//! A [`session::RespSession`] is all of that but the sockets, and does no I/O.
//!
//! Invariants:
//! - Replies leave in the order of their commands, and a command never passes a write of its key.
//! - A command on several keys that reads them, and a transaction, sees one moment.
//! - A value of over 4 KiB moves between the socket and the arena, record by record.
//! - A reply that has begun is completed with the right bytes, or the connection closes.

mod accept;
mod arguments;
mod catalogue;
mod client;
mod cluster;
mod connection;
mod expiry;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod glob;
mod info;
mod inline;
mod input;
mod local;
mod memory_connection;
mod output;
mod parser;
mod pipeline;
mod plan;
#[cfg(test)]
mod properties;
mod session;
mod slowlog;
mod span;
mod transaction;
mod transport;
mod upload;

pub use accept::RespAcceptor;
pub use memory_connection::MemoryConnection;
pub use span::Span;
pub use transport::RespTransport;

use crate::Secrets;
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::text::Escaped;

/// The release of Redis whose replies these are.
const REDIS_VERSION: &str = "7.0.0";

#[derive(Clone, Default)]
pub struct RedisSettings {
    pub passwords: Secrets,
    /// Whether a connection's writes take effect in the order sent.
    pub orders_writes: bool,
    pub allows_flush: bool,
}

/// What the connections of one worker have in common.
struct Host {
    assignment: ShardAssignment,
    settings: RedisSettings,
}

/// An error reply: a code in capitals, then the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Refusal(String);

impl Refusal {
    fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    fn syntax() -> Self {
        Self::new("ERR syntax error")
    }

    fn arity(command: &str) -> Self {
        Self(format!("ERR wrong number of arguments for '{command}' command"))
    }

    fn subcommand(command: &str, word: &[u8]) -> Self {
        Self(format!(
            "ERR unknown subcommand '{}' of {command}, or wrong number of arguments; COMMAND DOCS {command} lists those that are supported",
            quote(word)
        ))
    }
}

/// The start of a client's word, for an error.
fn quote(word: &[u8]) -> Escaped<'_> {
    Escaped(&word[..word.len().min(128)])
}

fn is(word: &[u8], name: &str) -> bool {
    word.eq_ignore_ascii_case(name.as_bytes())
}
