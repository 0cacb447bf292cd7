//! Whether `--destroy` names everything that a run would erase.

use std::path::Path;

use itertools::Itertools;

use super::testbed::Subject;
use crate::ToolError;
use nvmerail_device::admin::Identity;
use nvmerail_device::{DriveName, identity};
use nvmerail_proto::text::shell_word;

/// A drive under test, or another namespace that its purge reaches.
#[derive(Clone, Copy)]
struct EraseTarget<'a> {
    subject: &'a Subject,
    serial: Option<&'a str>,
    namespace: Option<u32>,
    is_under_test: bool,
}

impl EraseTarget<'_> {
    /// Another namespace of its controller.
    fn neighbour(self, id: u32) -> Self {
        Self { namespace: Some(id), is_under_test: false, ..self }
    }

    fn path(&self) -> Option<&Path> {
        if self.is_under_test {
            return self.subject.path.as_deref();
        }
        self.subject.neighbours.iter().find(|(id, _)| Some(*id) == self.namespace).map(|(_, path)| &**path)
    }

    /// A controller's name alone stands only for namespaces that are under test.
    fn is_named_by(&self, word: &str) -> bool {
        let is_it =
            |namespace: Option<u32>| namespace.map_or(self.is_under_test, |id| Some(id) == self.namespace);
        let names = [word.parse(), format!("serial:{word}").parse()];
        names.iter().flatten().any(|name| match (name, &self.subject.name) {
            (DriveName::Path(path), _) => {
                identity(path).is_some_and(|named| Some(named) == self.path().and_then(identity))
            }
            (DriveName::Serial { serial, namespace }, _) if self.serial == Some(serial) => is_it(*namespace),
            (DriveName::Pci { address, namespace }, _) if self.serial.is_some() => {
                self.subject.address == Some(*address) && is_it(*namespace)
            }
            (name, own) => self.is_under_test && name == own,
        })
    }

    fn flag(&self) -> String {
        let word = match (self.serial, self.namespace) {
            _ if self.is_under_test => {
                self.serial.map_or_else(|| self.subject.name.to_string(), str::to_owned)
            }
            (Some(serial), Some(id)) => format!("{serial}/{id}"),
            _ => format!("SERIAL/{}", self.namespace.unwrap_or(0)),
        };
        format!("--destroy {}", shell_word(&word))
    }
}

/// The flags that are still needed. A word that names nothing is an error, since it may be a slip.
pub fn missing(
    drives: &[(&Subject, Option<&Identity>)],
    purges: bool,
    destroy: &[String],
) -> Result<Vec<String>, ToolError> {
    let mut targets = Vec::new();
    for &(subject, known) in drives {
        let serial = known.map(|known| known.serial.as_str()).filter(|serial| !serial.is_empty());
        let namespace = known.map(|known| known.namespace);
        let own = EraseTarget { subject, serial, namespace, is_under_test: true };
        targets.push(own);
        let is_under_test = |id: u32| {
            let is_it = |other: &Identity| {
                other.namespace == id && Some(&other.serial) == known.map(|known| &known.serial)
            };
            drives.iter().any(|(other, known)| {
                other.address == subject.address && !other.is_partition && known.is_some_and(is_it)
            })
        };
        let reached = known
            .filter(|known| purges && known.can_purge && !subject.is_partition)
            .map_or(&[][..], |known| &known.purge_reaches);
        let others = reached.iter().filter(|&&id| !is_under_test(id));
        targets.extend(others.map(|&id| own.neighbour(id)));
    }
    let names = |target: &EraseTarget<'_>, word: &str| {
        let mut neighbours = target.subject.neighbours.iter().map(|(id, _)| target.neighbour(*id));
        target.is_named_by(word) || neighbours.any(|neighbour| neighbour.is_named_by(word))
    };
    if let Some(stray) = destroy.iter().find(|word| !targets.iter().any(|target| names(target, word))) {
        let flags = targets.iter().map(EraseTarget::flag).join(" ");
        return Err(ToolError::Usage(format!(
            "nothing was written: --destroy {stray:?} names none of the drives; for them it is {flags}"
        )));
    }
    let unnamed = targets.iter().filter(|target| !destroy.iter().any(|word| target.is_named_by(word)));
    Ok(unnamed.map(EraseTarget::flag).unique().collect())
}

pub fn refusal(missing: &[String], drives: &[(&Subject, Option<&Identity>)], purges: bool) -> ToolError {
    let wide =
        drives.iter().find(|(_, known)| purges && known.is_some_and(|known| !known.purge_reaches.is_empty()));
    let reach = wide.map_or_else(String::new, |(subject, _)| {
        format!(", and a purge of {} erases every namespace of its controller", subject.name)
    });
    ToolError::Usage(format!(
        "nothing was written: this run erases its drives{reach}. To allow that, add {}",
        missing.join(" ")
    ))
}
