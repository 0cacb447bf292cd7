//! The evidence about one drive, and about all of them at once.

use serde::Serialize;

use crate::NotMeasured;
use crate::qualify::measurement::Measurement;
use crate::qualify::profile::Load;
use crate::qualify::stamp::Audit;
use crate::qualify::steady::Track;
use crate::qualify::tally::Faults;
use crate::qualify::testbed::Subject;
use nvmerail_device::IoError;
use nvmerail_device::admin::{Identity, LoggedError, Smart};
use nvmerail_proto::limits::PAGE;
use nvmerail_sys::host::pci::{Link, PciePath};
use nvmerail_sys::host::topology::Topology;

/// More than this share of blank pages makes reads look faster than they are.
pub const BLANK_PERCENT: f64 = 5.0;

#[derive(Clone, Default, Serialize)]
pub struct Snapshot {
    pub smart: Option<Smart>,
    pub error_log: Option<Vec<LoggedError>>,
    /// Why one of those two is missing.
    pub unread: Option<NotMeasured>,
    pub pcie: Option<PciePath>,
}

fn explain(error: IoError) -> NotMeasured {
    match error {
        IoError::Os(libc::EACCES | libc::EPERM) => NotMeasured::because("admin commands need root"),
        other => NotMeasured(format!("an admin command failed: {other}")),
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Purge {
    Done,
    Impossible(NotMeasured),
    Failed(String),
}

#[derive(Clone, Default, Serialize)]
pub struct DriveRecord {
    pub name: String,
    pub capacity_bytes: u64,
    pub identity: Option<Identity>,
    /// Why it has no identity.
    pub unidentified: Option<NotMeasured>,
    pub before: Snapshot,
    pub after: Snapshot,
    /// These two are the worst that was seen between any two steps.
    pub hottest_celsius: Option<f64>,
    pub downtrained: Option<Link>,
    pub purge: Option<Purge>,
    pub blank_percent: Option<f64>,
    pub steady_state: Vec<Track>,
    pub measurements: Vec<Measurement>,
    pub sweeps: Vec<Measurement>,
    #[serde(rename = "verifications")]
    pub audits: Vec<Audit>,
    pub faults: Faults,
    /// The same for the namespaces of one controller, and for files on one disk.
    #[serde(skip)]
    pub hardware: String,
}

impl DriveRecord {
    pub fn new(subject: &Subject, topology: &Topology) -> Self {
        let identity = subject.admin.clone().and_then(|admin| Identity::read(&*admin).map_err(explain));
        let mut record = Self {
            name: subject.name.to_string(),
            capacity_bytes: subject.pages * PAGE as u64,
            hardware: identity.as_ref().map_or_else(
                |_| format!("{:?}", subject.device_number),
                |known| format!("{} {:?}", known.serial, subject.address),
            ),
            unidentified: identity.as_ref().err().cloned(),
            identity: identity.ok(),
            ..Self::default()
        };
        record.observe(subject, topology);
        Self { before: record.after.clone(), ..record }
    }

    pub fn observe(&mut self, subject: &Subject, topology: &Topology) {
        let ask = || {
            let admin = subject.admin.clone()?;
            let smart = Smart::read(&*admin).map_err(explain)?;
            let identity =
                self.identity.as_ref().ok_or_else(|| self.unidentified.clone().unwrap_or_default());
            Ok((smart, identity.and_then(|known| known.error_log(&*admin).map_err(explain))))
        };
        let (smart, error_log) =
            ask().map_or_else(|why: NotMeasured| (None, Err(why)), |(smart, log)| (Some(smart), log));
        let pcie = subject.address.and_then(|address| PciePath::of(topology, address));
        self.hottest_celsius =
            self.hottest_celsius.into_iter().chain(smart.as_ref().and_then(Smart::celsius)).reduce(f64::max);
        let downtrained = pcie.iter().flat_map(|route| &route.links).find(|link| link.is_downtrained());
        self.downtrained = self.downtrained.take().or(downtrained.cloned());
        self.after =
            Snapshot { smart, unread: error_log.as_ref().err().cloned(), error_log: error_log.ok(), pcie };
    }

    pub fn purge(&mut self, subject: &Subject) {
        let impossible = |why: &str| Purge::Impossible(NotMeasured::because(why));
        self.purge = Some(match (&subject.admin, &self.identity) {
            _ if subject.is_partition => impossible("it is a partition, and a purge would erase the others"),
            (Ok(admin), Some(identity)) if identity.can_purge => match identity.purge(&**admin) {
                Ok(()) => Purge::Done,
                Err(error @ IoError::Os(libc::EACCES | libc::EPERM)) => Purge::Impossible(explain(error)),
                Err(error) => Purge::Failed(format!("FORMAT NVM failed: {error}")),
            },
            (_, Some(_)) => impossible("it does not have the FORMAT NVM command"),
            (_, None) => Purge::Impossible(self.unidentified.clone().unwrap_or_default()),
        });
    }

    pub fn measured(&self, load: Load) -> Option<&Measurement> {
        self.measurements.iter().find(|measurement| measurement.load == load)
    }

    /// With those of the sweeps.
    pub fn runs(&self) -> impl Iterator<Item = &Measurement> {
        self.measurements.iter().chain(&self.sweeps)
    }

    pub fn looks_unwritten(&self) -> bool {
        self.blank_percent > Some(BLANK_PERCENT)
    }

    /// Those that the run has added to its error log.
    pub fn new_errors(&self) -> impl Iterator<Item = &LoggedError> {
        let is_new =
            |entry: &&LoggedError| self.before.error_log.as_ref().is_some_and(|old| !old.contains(entry));
        self.after.error_log.iter().flatten().filter(is_new)
    }

    /// Why a step has no result for this drive.
    pub fn gap(&self) -> NotMeasured {
        match self.faults.abandoned {
            Some(_) => NotMeasured::because("the drive stopped working before this"),
            None => NotMeasured::because("the run did not get this far"),
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Member {
    pub name: String,
    #[serde(skip)]
    pub drive: usize,
    #[serde(flatten)]
    pub measurement: Measurement,
}

/// One load on all drives at once.
#[derive(Clone, Serialize)]
pub struct Group {
    pub workload: String,
    #[serde(flatten)]
    pub load: Load,
    pub gib_per_s: f64,
    /// What they did one by one, added up.
    pub sum_gib_per_s: f64,
    pub members: Vec<Member>,
}

impl Group {
    pub fn new(
        load: Load,
        members: impl Iterator<Item = (usize, Measurement)>,
        drives: &[DriveRecord],
    ) -> Self {
        let members: Vec<_> = members
            .map(|(drive, measurement)| Member { name: drives[drive].name.clone(), drive, measurement })
            .collect();
        let alone = members.iter().filter_map(|member| drives[member.drive].measured(load));
        Self {
            workload: load.to_string(),
            load,
            gib_per_s: members.iter().map(|member| member.measurement.gib_per_s).sum(),
            sum_gib_per_s: alone.map(|measurement| measurement.gib_per_s).sum(),
            members,
        }
    }
}
