//! Anonymous mappings, and the system calls that bind and fill them.

use std::alloc::Layout;
use std::any::Any;
use std::io;
use std::ptr::{self, NonNull};

use crate::host::fork::Creator;
use crate::host::{attribute, kib_field};
use nvmerail_proto::limits::{PAGE, narrow};

pub const HUGE_2M: usize = 2 << 20;
pub const HUGE_1G: usize = 1 << 30;

pub struct Mapping {
    pub base: NonNull<u8>,
    pub len: usize,
    origin: Origin,
    creator: Creator,
}

enum Origin {
    DefaultHugepages(Layout),
    Mmap { start: *mut libc::c_void, len: usize },
    Caller { _owner: Box<dyn Any + Send> },
}

impl Mapping {
    fn new(base: NonNull<u8>, len: usize, origin: Origin) -> Self {
        Self { base, len, origin, creator: Creator::this_process() }
    }

    /// Memory that lives as long as `owner`.
    pub fn of_caller(base: NonNull<u8>, len: usize, owner: Box<dyn Any + Send>) -> Self {
        Self::new(base, len, Origin::Caller { _owner: owner })
    }

    /// A child of `fork` does not get the mappings that we have made.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.creator.is_this_process() || matches!(self.origin, Origin::Caller { .. })
    }

    /// Reserves hugetlb pages of the given size.
    pub fn huge(len: usize, page: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(page);
        if meminfo("Hugepagesize") == Some(page) {
            let layout = Layout::from_size_align(len, page).map_err(io::Error::other)?;
            // SAFETY: callers never ask for an empty mapping, so the layout has a size.
            let base = NonNull::new(unsafe { hugepage_rs::alloc(layout) });
            let base = base.ok_or_else(io::Error::last_os_error)?;
            return Ok(Self::new(base, len, Origin::DefaultHugepages(layout)));
        }
        let size_flag = page.ilog2().cast_signed() << libc::MAP_HUGE_SHIFT;
        Self::mmap(len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_HUGETLB | size_flag)
    }

    /// Maps ordinary pages between guards, which also keep the kernel from merging the mapping
    /// with its neighbours in `smaps`.
    pub fn ordinary(len: usize, align: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(align);
        let mut mapping = Self::mmap(len + align + PAGE, libc::PROT_NONE, 0)?;
        let skip = align - mapping.base.addr().get() % align;
        // SAFETY: `skip` is at most `align`, so `len` bytes from there lie inside the mapping.
        mapping.base = unsafe { mapping.base.add(skip) };
        mapping.len = len;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the range belongs to this mapping, which nothing else knows of yet.
        check(unsafe { libc::mprotect(mapping.base.as_ptr().cast(), len, access) }.into())?;
        Ok(mapping)
    }

    fn mmap(len: usize, protection: i32, flags: i32) -> io::Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        match NonNull::new(start.cast()) {
            Some(base) if start != libc::MAP_FAILED => Ok(Self::new(base, len, Origin::Mmap { start, len })),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is this mapping's, and no `Advice` changes its contents.
        check(unsafe { libc::madvise(self.base.as_ptr().cast(), self.len, advice as i32) }.into())
    }

    pub fn bind(&self, numa_node: usize) -> io::Result<()> {
        let mut mask = vec![0u64; numa_node / 64 + 2];
        mask[numa_node / 64] = 1 << (numa_node % 64);
        let (start, bits) = (self.base.as_ptr(), mask.len() * 64);
        // SAFETY: the range is this mapping's, and the kernel reads at most `bits` bits of `mask`.
        check(unsafe {
            libc::syscall(libc::SYS_mbind, start, self.len, libc::MPOL_BIND, mask.as_ptr(), bits, 0)
        })
    }

    /// Faults every page in by writing to it. On hugetlb pages this could raise SIGBUS.
    pub fn touch(&mut self) {
        for offset in (0..self.len).step_by(PAGE) {
            // SAFETY: the offset is inside the mapping, which is still exclusively ours.
            unsafe { self.base.add(offset).write_volatile(0) };
        }
    }

    /// How much of the mapping the kernel has backed with transparent hugepages.
    pub fn transparent_bytes(&self) -> io::Result<usize> {
        let smaps = std::fs::read_to_string("/proc/self/smaps")?;
        let heading = format!("{:x}-", self.base.addr());
        let ours = smaps.lines().skip_while(|line| !line.starts_with(&heading));
        Ok(kib_field(ours, "AnonHugePages").map_or(0, narrow))
    }
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Advice {
    Hugepages = libc::MADV_HUGEPAGE,
    NoHugepages = libc::MADV_NOHUGEPAGE,
    /// A child's copy-on-write would move our pages away from under their DMA mappings.
    DontFork = libc::MADV_DONTFORK,
    Populate = libc::MADV_POPULATE_WRITE,
    Collapse = 25,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        match self.origin {
            Origin::Caller { .. } => {}
            // Something else may lie at its address by now.
            _ if !self.is_mapped() => {}
            // SAFETY: allocated with this layout, and every user of the memory keeps us alive.
            Origin::DefaultHugepages(layout) => unsafe {
                hugepage_rs::dealloc(self.base.as_ptr(), layout);
            },
            // SAFETY: exactly what `mmap` returned, and every user of the memory keeps us alive.
            Origin::Mmap { start, len } => unsafe {
                libc::munmap(start, len);
            },
        }
    }
}

fn check(result: libc::c_long) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn meminfo(name: &str) -> Option<usize> {
    kib_field(attribute("/proc/meminfo")?.lines(), name).map(narrow)
}

/// Returns the heap's free pages to the kernel. glibc otherwise keeps them for the thread that had them.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that the allocator holds free.
    unsafe {
        libc::malloc_trim(0)
    };
}
