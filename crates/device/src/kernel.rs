//! A block device or file, opened for direct I/O and locked against other processes.

use std::fs::{File, Metadata, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::open::Exclusion;
use crate::{DeviceError, DriveName, IoError, PageCount, sector_metadata};
use nvmerail_proto::limits::PAGE;
use nvmerail_sys::host::block_queue::QueueLimits;
use nvmerail_sys::host::nvme::{BlockDevice, GenericDevice};
use nvmerail_sys::host::{cpu, in_use, is_in_ram};

/// A killed node's lock lasts until its last I/O has landed, and udev opens devices in passing.
const RELEASE_WAIT: Duration = Duration::from_secs(3);

pub struct KernelDrive {
    pub name: DriveName,
    pub file: File,
    pub pages: PageCount,
    /// `None` where no one block queue lies below, as for a file on tmpfs.
    pub limits: Option<QueueLimits>,
    pub has_poll_queues: bool,
    /// Never a file, whose holes would be slow to write again.
    pub can_deallocate: bool,
    /// A file always has, since its file system has metadata to write.
    pub has_volatile_cache: bool,
    pub is_on_a_fabric: bool,
    /// Linux reconnects unseen to a target that has lost its cache, and the next flush then succeeds
    /// without the writes before it. So each write must bypass that cache.
    pub needs_fua: bool,
    pub exclusion: Exclusion,
    /// Those of the thread that opened it. Its slow work runs there, and not on a worker's.
    pub cpus: Vec<usize>,
    pub identity: Option<(u64, u64)>,
    /// The character device that takes NVMe commands for the namespace.
    commands: Option<(File, GenericDevice)>,
}

/// Equal for any two paths to the same drive.
pub fn identity(path: &Path) -> Option<(u64, u64)> {
    let found = path.metadata().ok()?;
    Some(if found.file_type().is_block_device() { (found.rdev(), 0) } else { (found.dev(), found.ino()) })
}

impl KernelDrive {
    /// A block device that has been pulled has no size, so a write to it also finds "no space".
    pub fn diagnose(&self, error: IoError) -> IoError {
        let has_its_size = || (&self.file).seek(SeekFrom::End(0)).is_ok_and(|end| end >= self.pages.bytes());
        if error.is_no_space() && !has_its_size() { IoError::Gone } else { error }
    }

    /// `ours` lists all of the node's drives, which may share a controller with this one.
    pub fn open(
        name: &DriveName,
        path: &Path,
        ours: &[PathBuf],
        access: Access,
        notes: &mut Vec<String>,
    ) -> Result<Self, DeviceError> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => DeviceError::Missing(name.clone()),
            _ => DeviceError::Open { drive: name.clone(), cause },
        };
        let metadata = path.metadata().map_err(failed)?;
        let block = BlockDevice::of(&metadata);
        if block.is_none() && !metadata.is_file() {
            return Err(DeviceError::WrongKind(name.clone()));
        }
        let mut siblings: Vec<_> =
            block.iter().flat_map(BlockDevice::siblings).map(|other| other.device).collect();
        siblings.retain(|sibling| ours.iter().all(|own| identity(own) != identity(sibling)));

        let needs_fua = BlockDevice::new(if block.is_some() { metadata.rdev() } else { metadata.dev() })
            .has_a_remote_cache();
        let flags = if needs_fua { libc::O_DSYNC } else { 0 };
        let deadline = Instant::now() + RELEASE_WAIT;
        let (mut file, direct) = loop {
            match claim(path, &metadata, &siblings, access, flags).map_err(failed)? {
                Claim::Ours { file, direct } => break (file, direct),
                Claim::Taken(user) if Instant::now() > deadline => {
                    return Err(DeviceError::InUse { drive: name.clone(), user });
                }
                Claim::Taken(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        };

        if let Some(block) = &block {
            if block.is_zoned() {
                return Err(DeviceError::CommandSet(name.clone()));
            }
            let sector = rustix::fs::ioctl_blksszget(&file).map_err(|errno| failed(errno.into()))?;
            match sector_metadata(&file) {
                Ok(metadata) if sector as usize > PAGE || metadata != 0 => {
                    return Err(DeviceError::SectorFormat { drive: name.clone(), sector, metadata });
                }
                Ok(_) => {}
                // The block layer supplies any metadata itself, so only NVMe commands must be refused.
                Err(cause) => tracing::warn!("{}", DeviceError::UnknownFormat { drive: name.clone(), cause }),
            }
        } else if is_in_ram(path) {
            notes.push("drive files are on tmpfs, so I/O is a memory copy and nothing survives a reboot; put them on a disk".to_owned());
        } else if !direct {
            notes.push("fell back to the page cache: the drives' file system refuses O_DIRECT; use ext4, XFS or block devices".to_owned());
        }
        let pages = PageCount::within(file.seek(SeekFrom::End(0)).map_err(failed)?);
        let limits = match &block {
            Some(block) => block.limits(metadata.rdev()),
            None => BlockDevice::new(metadata.dev()).limits_for_files().filter(|_| direct),
        };
        Ok(Self {
            name: name.clone(),
            file,
            pages,
            limits,
            has_poll_queues: limits.is_some() && block.as_ref().is_some_and(BlockDevice::has_poll_queues),
            can_deallocate: block.as_ref().is_some_and(BlockDevice::can_deallocate),
            has_volatile_cache: block.as_ref().is_none_or(BlockDevice::has_volatile_cache),
            is_on_a_fabric: block.as_ref().is_some_and(BlockDevice::is_on_a_fabric),
            needs_fua,
            exclusion: Exclusion::default(),
            cpus: cpu::allowed().unwrap_or_default(),
            identity: identity(path),
            commands: None,
        })
    }

    pub fn open_command_path(&mut self, access: Access) -> Result<(), DeviceError> {
        let failed = |cause| DeviceError::Open { drive: self.name.clone(), cause };
        let metadata = self.file.metadata().map_err(failed)?;
        // Commands address the whole namespace, so under a partition's name they would hit its neighbours.
        let found = BlockDevice::of(&metadata).and_then(|block| block.generic_device(metadata.rdev()));
        let found = found.ok_or_else(|| DeviceError::NoNamespace(self.name.clone()))?;
        sector_metadata(&self.file)
            .map_err(|cause| DeviceError::UnknownFormat { drive: self.name.clone(), cause })?;
        let file = OpenOptions::new().read(true).write(access == Access::Write).open(&found.path);
        let is_it = |file: &File| file.metadata().is_ok_and(|opened| opened.rdev() == found.number);
        let file = file.and_then(|file| is_it(&file).then_some(file).ok_or(io::ErrorKind::NotFound.into()));
        let file = file.map_err(|cause| DeviceError::NoCommandPath { path: found.path.clone(), cause })?;
        self.commands = Some((file, found));
        Ok(())
    }

    pub fn command_path(&self) -> &(File, GenericDevice) {
        self.commands.as_ref().expect("the passthru backend opens it with the drive")
    }
}

enum Claim {
    Ours { file: File, direct: bool },
    Taken(String),
}

fn claim(
    path: &Path,
    metadata: &Metadata,
    siblings: &[PathBuf],
    access: Access,
    flags: i32,
) -> io::Result<Claim> {
    let is_block = !metadata.is_file();
    if is_block && let Some(user) = in_use::user_of(path) {
        return Ok(Claim::Taken(user));
    }
    for sibling in siblings {
        if let Some(user) = in_use::user_of(sibling) {
            return Ok(Claim::Taken(format!("{} on the same controller is {user}", sibling.display())));
        }
    }
    let exclusive = if is_block { libc::O_EXCL } else { 0 };
    let open = |direct| {
        OpenOptions::new()
            .read(true)
            .write(access == Access::Write)
            .custom_flags(flags | direct | exclusive)
            .open(path)
    };
    let (file, direct) = match open(libc::O_DIRECT) {
        Ok(file) => (file, true),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => (open(0)?, false),
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            return Ok(Claim::Taken(in_use::CLAIMED.to_owned()));
        }
        Err(error) => return Err(error),
    };
    match file.try_lock() {
        Ok(()) => Ok(Claim::Ours { file, direct }),
        Err(TryLockError::WouldBlock) => {
            Ok(Claim::Taken("locked by another process, probably a running node".to_owned()))
        }
        Err(TryLockError::Error(error)) => Err(error),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_space_on_a_drive_that_has_lost_its_size_means_that_it_is_gone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        let name = DriveName::Path(file.path().to_owned());
        let drive = KernelDrive::open(&name, file.path(), &[], Access::Write, &mut Vec::new()).unwrap();
        let no_space = IoError::Os(libc::ENOSPC);
        assert_eq!(drive.diagnose(no_space), no_space);
        file.as_file().set_len(0).unwrap();
        assert_eq!(drive.diagnose(no_space), IoError::Gone);
    }
}
