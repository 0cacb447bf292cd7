//! Why a configuration, or one value of it, cannot be used.

use std::io;
use std::path::PathBuf;

use crate::os_error::reading;
use crate::text::one_line;

/// Why a configuration cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The file cannot be read.
    #[error(
        "cannot read the config {path:?} {}",
        reading(cause, "check the path, or make one with `nvmerail init DIR`")
    )]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// One line is wrong.
    #[error("{}, line {line}: {problem}", one_line(&path.to_string_lossy()))]
    Line {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong, and the fix.
        problem: String,
    },
    /// A setting is out of range, or contradicts another.
    #[error("config: `{key}` {problem}")]
    Setting {
        /// The setting.
        key: &'static str,
        /// What is wrong, and the fix.
        problem: String,
    },
    /// The cluster map is unusable, or does not fit the node.
    #[error("the cluster map {}{problem}", path.as_ref().map_or_else(String::new, |path| format!("{path:?} ")))]
    Map {
        /// Its file, if it has one.
        path: Option<PathBuf>,
        /// What is wrong, and the fix.
        problem: String,
    },
    /// The token file is unusable.
    #[error("the token file {path:?} {problem}")]
    Token {
        /// The file.
        path: PathBuf,
        /// What is wrong, and the fix.
        problem: String,
    },
}

impl ConfigError {
    #[doc(hidden)]
    pub fn setting(key: &'static str, problem: impl Into<String>) -> Self {
        Self::Setting { key, problem: problem.into() }
    }
}

/// Text that is not a valid value for its setting.
#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
#[error("{text:?} is not {what}; {fix}")]
pub struct BadValue {
    text: String,
    what: &'static str,
    fix: String,
}

impl BadValue {
    #[doc(hidden)]
    pub fn new(text: &str, what: &'static str, fix: impl Into<String>) -> Self {
        Self { text: text.to_owned(), what, fix: fix.into() }
    }
}
