//! A prefaulted mapping on the best pages to be had or on exactly those asked for, or a caller's own memory.

use std::any::Any;
use std::io;
use std::ptr::NonNull;

use parking_lot::{Mutex, MutexGuard};

use super::mapping::{Advice, HUGE_1G, HUGE_2M, Mapping, meminfo};
use crate::host::headroom::Headroom;
use crate::host::hugepages::Pool;
use nvmerail_proto::config::Pages;
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::os_error::{DENIED, OWN, explain, is_out_of_descriptors};
use nvmerail_proto::text::Size;

#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    #[error("cannot get {} of {} hugepages {}", Size::of(*len), Size::of(*page), explain(cause, &[
        // EFAULT is the answer where the pages are reserved, but on another NUMA node.
        (&[libc::ENOMEM, libc::EFAULT, libc::EINVAL], &format!(
            "reserve {} for each worker in {pool}, as `nvmerail host setup` does", len.div_ceil(*page)
        )),
    ]))]
    Hugetlb { len: usize, page: usize, pool: String, cause: io::Error },
    #[error(
        "the kernel backed {} of {} with transparent hugepages; write \"madvise\" to \
         /sys/kernel/mm/transparent_hugepage/enabled, or free some memory",
        Size::of(*got), Size::of(*len)
    )]
    Transparent { len: usize, got: usize },
    #[error("cannot get {} of memory {}", Size::of(*len), explain(cause, &[(&[libc::ENOMEM, OWN], "ask for less")]))]
    Exhausted { len: usize, cause: io::Error },
}

impl MemoryError {
    /// Whether less memory, or other pages, could cure it.
    pub fn is_about_the_pages(&self) -> bool {
        !matches!(self, Self::Hugetlb { cause, .. } | Self::Exhausted { cause, .. } if is_out_of_descriptors(cause))
    }
}

pub struct Region {
    /// Dropped first: a registration must end before its memory is unmapped.
    attachments: Mutex<Vec<Box<dyn Any + Send>>>,
    mapping: Mapping,
    pages: Pages,
    numa_node: Option<usize>,
    is_writable: bool,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Region {}
// SAFETY: a shared region only hands out its address; the ranges cut from it guard the bytes.
unsafe impl Sync for Region {}

impl Region {
    /// Maps at least `len` zeroed bytes. What `auto` had to settle for is added to `notes`.
    pub fn map(
        len: usize,
        pages: Pages,
        numa_node: Option<usize>,
        notes: &mut Vec<String>,
    ) -> Result<Self, MemoryError> {
        let mut attempt = |pages| Self::map_exactly(len.max(1), pages, numa_node, notes);
        if pages != Pages::Auto {
            return attempt(pages);
        }
        if len >= HUGE_1G
            && let Ok(region) = attempt(Pages::Huge1G)
        {
            return Ok(region);
        }
        let no_hugetlb = match attempt(Pages::Huge2M) {
            Ok(region) => return Ok(region),
            Err(error) => error,
        };
        let region = match attempt(Pages::Transparent) {
            Err(error) if error.is_about_the_pages() => attempt(Pages::Small),
            other => other,
        }?;
        notes.push(format!("fell back to {}: {no_hugetlb}", region.pages.describe()));
        Ok(region)
    }

    fn map_exactly(
        len: usize,
        pages: Pages,
        numa_node: Option<usize>,
        notes: &mut Vec<String>,
    ) -> Result<Self, MemoryError> {
        let hugetlb = match pages {
            Pages::Huge1G => Some(HUGE_1G),
            Pages::Huge2M => Some(HUGE_2M),
            _ => None,
        };
        let failed = |cause| match hugetlb {
            Some(page) => MemoryError::Hugetlb {
                len,
                page,
                pool: Pool { page_bytes: page, numa_node }.setting(),
                cause,
            },
            None => MemoryError::Exhausted { len, cause },
        };
        let mut mapping = match hugetlb {
            Some(page) => Mapping::huge(len, page),
            None => map_ordinary(len, pages == Pages::Transparent),
        }
        .map_err(failed)?;
        mapping.advise(Advice::DontFork).map_err(failed)?;

        // Bind first: a reservation is not per node, so only the prefault proves the pages exist.
        let numa_node = numa_node.filter(|&node| {
            let cases = [
                (DENIED, "allow the mbind call"),
                (&[libc::EINVAL][..], "give this process a cpuset that has that node's memory"),
            ];
            let refused =
                |cause| format!("memory is not bound to NUMA node {node} {}", explain(&cause, &cases));
            mapping.bind(node).map_err(|cause| notes.push(refused(cause))).is_ok()
        });
        match mapping.advise(Advice::Populate) {
            // Kernels before 5.14 lack the advice.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) && hugetlb.is_none() => {
                mapping.touch();
            }
            populated => populated.map_err(failed)?,
        }

        if pages == Pages::Transparent {
            let mut got = mapping.transparent_bytes().map_err(failed)?;
            if got > 0 && got < mapping.len && mapping.advise(Advice::Collapse).is_ok() {
                got = mapping.transparent_bytes().map_err(failed)?;
            }
            if got < mapping.len {
                return Err(MemoryError::Transparent { len: mapping.len, got });
            }
        }
        Ok(Self { attachments: Mutex::default(), mapping, pages, numa_node, is_writable: true })
    }

    pub(super) fn of_caller(
        base: NonNull<u8>,
        len: usize,
        is_writable: bool,
        owner: Box<dyn Any + Send>,
    ) -> Self {
        let mapping = Mapping::of_caller(base, len, owner);
        Self { attachments: Mutex::default(), mapping, pages: Pages::Small, numa_node: None, is_writable }
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.mapping.is_mapped()
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub fn base(&self) -> NonNull<u8> {
        self.mapping.base
    }

    pub fn size(&self) -> usize {
        self.mapping.len
    }

    /// The pages that it lies on; never [`Pages::Auto`].
    pub fn pages(&self) -> Pages {
        self.pages
    }

    /// Whether it lies on reserved hugepages, which the kernel never splits.
    pub fn is_hugetlb(&self) -> bool {
        matches!(self.pages, Pages::Huge1G | Pages::Huge2M)
    }

    pub fn numa_node(&self) -> Option<usize> {
        self.numa_node
    }

    /// Registrations that are to last exactly as long as the memory.
    pub fn attachments(&self) -> MutexGuard<'_, Vec<Box<dyn Any + Send>>> {
        self.attachments.lock()
    }
}

fn map_ordinary(len: usize, transparent: bool) -> io::Result<Mapping> {
    // Prefaulting more than there is would wake the OOM killer instead of failing.
    let is_too_much = || {
        meminfo("MemAvailable").is_some_and(|available| len > available)
            || Headroom::now().is_ok_and(|headroom| len as u64 > headroom.bytes)
    };
    if len > 64 << 20 && is_too_much() {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    let mapping = Mapping::ordinary(len, if transparent { HUGE_2M } else { PAGE })?;
    // A kernel without transparent hugepages refuses both; `smaps` tells what we got.
    let _ = mapping.advise(if transparent { Advice::Hugepages } else { Advice::NoHugepages });
    Ok(mapping)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_pages_forbid_transparent_hugepages() {
        let region = Region::map(8 << 20, Pages::Small, None, &mut Vec::new()).unwrap();
        assert_eq!(region.mapping.transparent_bytes().unwrap(), 0);
    }

    #[test]
    fn an_explicit_page_size_fails_with_the_fix_instead_of_falling_back() {
        let error = Region::map(1 << 44, Pages::Huge1G, None, &mut Vec::new()).err().unwrap();
        assert!(error.to_string().contains("hugepages-1048576kB/nr_hugepages"), "{error}");
    }

    #[test]
    fn auto_says_so_exactly_when_it_falls_back() {
        let mut notes = Vec::new();
        let region = Region::map(4 << 20, Pages::Auto, None, &mut notes).unwrap();
        assert_eq!(notes.is_empty(), region.pages() == Pages::Huge2M, "{notes:?}");
    }

    #[test]
    fn more_memory_than_the_machine_has_is_an_error() {
        let error = Region::map(1 << 45, Pages::Auto, None, &mut Vec::new()).err().unwrap();
        assert!(matches!(error, MemoryError::Exhausted { .. }), "{error}");
    }
}
