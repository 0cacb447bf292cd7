//! One line of the doctor's report.

use std::fmt;

use serde::Serialize;

use nvmerail_proto::text::one_line;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It may cost speed.
    Warn,
    /// It surely does, or the node will not start.
    Fail,
    Skip,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub found: String,
    /// A line for the shell. What no command can do stands in its comment.
    pub fix: Option<String>,
}

pub struct Finding {
    status: Status,
    found: String,
    fix: String,
}

impl Finding {
    pub fn warn(found: String, fix: String) -> Self {
        Self { status: Status::Warn, found, fix }
    }

    pub fn fail(found: String, fix: String) -> Self {
        Self { status: Status::Fail, found, fix }
    }

    pub fn fails_if(self, is_grave: bool) -> Self {
        if is_grave { Self { status: Status::Fail, ..self } } else { self }
    }
}

/// A check for each finding. With none there is one: `otherwise` says what is well, or why it was skipped.
pub fn conclude(
    name: &'static str,
    findings: impl IntoIterator<Item = Finding>,
    otherwise: Result<String, &str>,
) -> Vec<Check> {
    let check = |Finding { status, found, fix }| Check { name, status, found, fix: Some(fix) };
    let checks: Vec<_> = findings.into_iter().map(check).collect();
    let (status, found) =
        otherwise.map_or_else(|why| (Status::Skip, why.to_owned()), |well| (Status::Ok, well));
    if checks.is_empty() { vec![Check { name, status, found, fix: None }] } else { checks }
}

/// What [`conclude`] is to say where there was or was not something to look at.
pub fn seen(any: bool, well: impl Into<String>, why_not: &str) -> Result<String, &str> {
    if any { Ok(well.into()) } else { Err(why_not) }
}

pub fn boot_with(option: &str) -> String {
    format!(
        "sed -i 's/^GRUB_CMDLINE_LINUX=\"/&{option} /' /etc/default/grub && update-grub  \
         # then reboot; on Fedora or RHEL, grubby --update-kernel=ALL --args={option}"
    )
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warn => "WARN",
            Status::Fail => "FAIL",
            Status::Skip => "skip",
        };
        writeln!(f, "{status:5} {:18} {}", self.name, one_line(&self.found))?;
        self.fix.iter().try_for_each(|fix| writeln!(f, "{:>24} {}", "fix:", one_line(fix)))
    }
}
