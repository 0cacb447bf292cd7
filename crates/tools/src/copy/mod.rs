//! Copying a tree of files to keys and keys to a tree, and removing such keys. Copying is also how a store is
//! backed up and restored.

mod batch;
mod download;
mod folder;
mod lifetime;
mod names;
mod pipeline;
mod remove;
mod resume;
mod upload;

pub use remove::Removal;
pub use upload::{Metered, WriteOptions};

use std::fmt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde::Serialize;

use crate::ToolError;
use nvmerail_client::{Client, Error, ErrorKind};
use nvmerail_proto::text::{Escaped, Size, count};

/// A prefix that ends in none of these is taken as a folder's name.
const SEPARATORS: &[u8] = b"/:-_.";

/// As typed, or with a slash added.
fn prefix_of((typed, is_literal): (&[u8], bool)) -> Vec<u8> {
    let is_a_name = !is_literal && typed.last().is_some_and(|last| !SEPARATORS.contains(last));
    [typed, if is_a_name { b"/" } else { b"" }].concat()
}

fn hint_at_literal(outside: u64) -> Option<String> {
    (outside > 0).then(|| format!("--literal would take {} without that slash", count(outside, "key")))
}

fn nothing_under(prefix: &[u8], outside: u64) -> Error {
    let hint = hint_at_literal(outside).map_or_else(String::new, |hint| format!(", but {hint}"));
    Error::new(ErrorKind::NotFound, format!("no key starts with \"{}\"{hint}", Escaped(prefix)))
}

pub struct TreeCopy<'a> {
    client: &'a mut Client,
    typed: &'a [u8],
    prefix: Vec<u8>,
    directory: &'a Path,
    interrupted: &'a AtomicBool,
    keeps_lifetimes: bool,
}

impl<'a> TreeCopy<'a> {
    pub fn new(
        client: &'a mut Client,
        (typed, is_literal): (&'a [u8], bool),
        directory: &'a Path,
        interrupted: &'a AtomicBool,
    ) -> Self {
        Self {
            client,
            typed,
            prefix: prefix_of((typed, is_literal)),
            directory,
            interrupted,
            keeps_lifetimes: true,
        }
    }

    /// Whether TTLs and pins are left behind.
    pub fn values_only(self, values_only: bool) -> Self {
        Self { keeps_lifetimes: !values_only, ..self }
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    prefix: String,
    copied: u64,
    bytes: u64,
    /// Those that an earlier run of the same copy had done.
    resumed: u64,
    /// Keys that were deleted after the listing, or that a condition spared.
    skipped: u64,
    /// Files whose recorded time of expiry has passed.
    expired: u64,
    /// Keys that start with the prefix as it was typed, but not with its added slash.
    outside: u64,
    /// Those that an interruption, or an error that would repeat, cut short or kept from their turn.
    unfinished: u64,
    failures: Vec<String>,
    /// The drives and nodes whose keys could not be listed.
    gaps: Vec<String>,
}

impl Report {
    fn about(prefix: &[u8]) -> Self {
        Self { prefix: Escaped(prefix).to_string(), ..Self::default() }
    }

    pub fn outcome(&self) -> Result<(), ToolError> {
        let lacking = count(self.failures.len() as u64 + self.unfinished, "value");
        Err(match (self.gaps.first(), self.failures.last()) {
            (Some(gap), _) => {
                ToolError::Wrong(format!("the copy holds only the keys that could be listed: {gap}"))
            }
            (_, Some(last)) => ToolError::Wrong(format!(
                "the copy lacks {lacking}; remove the cause and run it again. The last failure: {last}"
            )),
            _ if self.unfinished > 0 => ToolError::Interrupted,
            _ => return Ok(()),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.gaps.iter().chain(&self.failures).try_for_each(|failure| writeln!(f, "failed: {failure}"))?;
        write!(
            f,
            "copied {} under \"{}\", {} in all",
            count(self.copied, "value"),
            self.prefix,
            Size(self.bytes)
        )?;
        for (number, what) in [
            (self.resumed, "done before"),
            (self.skipped, "skipped"),
            (self.expired, "expired, which --values-only would store"),
            (self.failures.len() as u64, "failed"),
            (self.unfinished, "unfinished"),
        ] {
            if number > 0 {
                write!(f, "; {number} {what}")?;
            }
        }
        hint_at_literal(self.outside).iter().try_for_each(|hint| write!(f, "; {hint}"))?;
        writeln!(f)
    }
}
