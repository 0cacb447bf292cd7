//! The page at each end of a drive that says what the drive is.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::extent::Extent;
use crate::members::{Member, Members};
use crate::page::{Uuid, has_valid_crc, stamp_crc};
use crate::stored_map::{MAX_EXTENTS, StoredMap};
use crate::{Layout, StoreError};
use nvmerail_device::{Access, Disk, PageCount, PageNo};
use nvmerail_proto::config::{MapVersion, WhenFull};
use nvmerail_proto::limits::{CHUNK, MAX_DRIVES, PAGE, narrow};
use nvmerail_proto::slots::{RecordedSlots, SLOT_WORDS, SLOTS, SlotSet};

const MAGIC: [u8; 4] = *b"NVRS";
/// Everything on a drive of format 1 is also valid in format 2, so a mount upgrades it by this number alone.
pub const FORMAT_VERSION: u32 = 2;
const POLICIES: [Option<WhenFull>; 3] = [None, Some(WhenFull::Refuse), Some(WhenFull::Evict)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    /// Of the disk format.
    pub version: u32,
    /// New at every format, so that nothing written before can pass for ours.
    pub drive: Uuid,
    pub shard: Uuid,
    pub position: usize,
    pub members: Members,
    /// Raised by every mount, before its first write.
    pub epoch: u32,
    pub layout: Layout,
    /// The slots that the shard may serve. It has none before the first mount.
    pub recorded_slots: RecordedSlots,
    /// Of the map that those are from, once the shard has joined a cluster.
    pub cluster: Option<MapVersion>,
    /// That map, or an earlier one.
    pub stored_map: StoredMap,
    /// Whether the last mount was of a store or of a cache. `None` before the first, and in format 1.
    pub when_full: Option<WhenFull>,
    /// A page of the data area, once the drive has been mounted where it [needs one](Disk::needs_an_owner_page).
    pub owner_page: Option<PageNo>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    crc: U32,
    version: U32,
    allocation_unit: U32,
    /// A release refuses a drive with a feature that it does not know.
    features: U64,
    drive: [u8; 16],
    shard: [u8; 16],
    position: U32,
    member_count: U32,
    epoch: U32,
    losses: U32,
    total_pages: U64,
    journal_pages: U64,
    checkpoint_pages: U64,
    max_keys: U64,
    members: [[U64; 2]; MAX_DRIVES],
    slots: [U64; SLOT_WORDS],
    division: U64,
    /// Its place in [`POLICIES`].
    when_full: U32,
    /// Those of this drive, and the least of all drives.
    moved_slots: [U16; 2],
    /// 0 for none.
    owner_page: U64,
    resize: Resize,
    cluster: ClusterRecord,
}

const _: () = assert!(size_of::<Encoded>() == PAGE);

/// All zeros until a shard's positions or weights change.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Resize {
    /// The drive with the highest has the shard's current members.
    epoch: U64,
    /// While keys move, the weights that they are leaving.
    previous_weights: [U64; MAX_DRIVES],
}

/// All zeros until the drive joins a cluster.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct ClusterRecord {
    identity: [u8; 16],
    map_epoch: U64,
    map_len: U32,
    map_crc: U32,
    /// Which half of `extents` has the map. The next one is written to the other, so it needs no free space.
    half: U64,
    extents: [[U64; MAX_EXTENTS]; 2],
}

impl ClusterRecord {
    fn new(MapVersion { cluster, epoch }: MapVersion, map: &StoredMap) -> Self {
        let pack = |half: usize, place: usize| {
            map.halves[half].get(place).map_or(U64::ZERO, |extent| U64::from_bytes(extent.pack()))
        };
        Self {
            identity: cluster,
            map_epoch: epoch.into(),
            map_len: map.len.into(),
            map_crc: map.crc.into(),
            half: (map.half as u64).into(),
            extents: [0, 1].map(|half| std::array::from_fn(|place| pack(half, place))),
        }
    }

    /// `None` unless these are exactly the bytes that [`new`](Self::new) would make.
    fn read(&self) -> Option<(Option<MapVersion>, StoredMap)> {
        if self.as_bytes().iter().all(|&byte| byte == 0) {
            return Some((None, StoredMap::default()));
        }
        let unpack = |half: [U64; MAX_EXTENTS]| {
            half.iter()
                .map(|packed| Extent::unpack(packed.to_bytes()))
                .filter(|extent| extent.pages.0 > 0)
                .collect()
        };
        let (len, crc, half) = (self.map_len.get(), self.map_crc.get(), usize::from(self.half != 0));
        let map = StoredMap { len, crc, half, halves: self.extents.map(unpack) };
        let version = MapVersion { cluster: self.identity, epoch: self.map_epoch.get() };
        let is_sound = Self::new(version, &map).as_bytes() == self.as_bytes() && len as usize <= CHUNK;
        is_sound.then_some((Some(version), map))
    }
}

impl Superblock {
    pub fn encode(&self) -> [u8; PAGE] {
        let mut members = [[U64::ZERO; 2]; MAX_DRIVES];
        let mut resize = Resize { epoch: self.members.epoch.into(), ..Resize::new_zeroed() };
        for (position, member) in self.members.all.iter().enumerate() {
            members[position] = [member.weight.into(), member.generation.into()];
            resize.previous_weights[position] = member.previous_weight.into();
        }
        let moved_slots = [self.members.all[self.position].moved_slots, self.members.moved_slots()];
        let encoded = Encoded {
            magic: MAGIC,
            crc: 0.into(),
            version: self.version.into(),
            allocation_unit: U32::new(narrow(PAGE)),
            features: 0.into(),
            drive: self.drive.0,
            shard: self.shard.0,
            position: U32::new(narrow(self.position)),
            member_count: U32::new(narrow(self.members.all.len())),
            epoch: self.epoch.into(),
            losses: self.members.losses.into(),
            total_pages: self.layout.total_pages.0.into(),
            journal_pages: self.layout.journal_pages.0.into(),
            checkpoint_pages: self.layout.checkpoint_pages.0.into(),
            max_keys: self.layout.max_keys.into(),
            members,
            slots: self.recorded_slots.slots.0.map(U64::new),
            division: self.recorded_slots.division.into(),
            when_full: U32::new(narrow(
                POLICIES.iter().position(|known| *known == self.when_full).expect("each policy has a number"),
            )),
            owner_page: self.owner_page.map_or(0, |at| at.0).into(),
            moved_slots: moved_slots.map(|count| U16::new(narrow(count))),
            resize,
            cluster: self.cluster.map_or_else(ClusterRecord::new_zeroed, |version| {
                ClusterRecord::new(version, &self.stored_map)
            }),
        };
        let mut page: [u8; PAGE] = zerocopy::transmute!(encoded);
        stamp_crc(&mut page);
        page
    }

    pub fn decode(page: &[u8; PAGE]) -> Result<Self, StoreError> {
        let damaged = StoreError::Damaged("no copy of its superblock is intact");
        let Some((encoded, _)) = Encoded::ref_from_prefix(page).ok().filter(|(e, _)| e.magic == MAGIC) else {
            return Err(StoreError::NotFormatted);
        };
        if !has_valid_crc(page) {
            return Err(damaged);
        }
        let (version, features) = (encoded.version.get(), encoded.features.get());
        if !(1..=FORMAT_VERSION).contains(&version)
            || features != 0
            || encoded.allocation_unit.get() as usize != PAGE
        {
            return Err(StoreError::NewerFormat { version, features });
        }
        let Some((cluster, stored_map)) = encoded.cluster.read() else { return Err(damaged) };
        let Some(&when_full) = POLICIES.get(encoded.when_full.get() as usize) else { return Err(damaged) };
        let (position, [own_moved, all_moved]) =
            (encoded.position.get() as usize, encoded.moved_slots.map(|count| usize::from(count.get())));
        let member = |at: usize| Member {
            weight: encoded.members[at][0].get(),
            generation: encoded.members[at][1].get(),
            previous_weight: encoded.resize.previous_weights[at].get(),
            moved_slots: if at == position { own_moved } else { all_moved },
        };
        let all = (0..MAX_DRIVES.min(encoded.member_count.get() as usize)).map(member).collect();
        let superblock = Self {
            version,
            when_full,
            owner_page: Some(PageNo(encoded.owner_page.get())).filter(|at| at.0 != 0),
            drive: Uuid(encoded.drive),
            shard: Uuid(encoded.shard),
            position,
            members: Members { epoch: encoded.resize.epoch.get(), losses: encoded.losses.get(), all },
            cluster,
            stored_map,
            epoch: encoded.epoch.get(),
            layout: Layout {
                total_pages: PageCount(encoded.total_pages.get()),
                journal_pages: PageCount(encoded.journal_pages.get()),
                checkpoint_pages: PageCount(encoded.checkpoint_pages.get()),
                max_keys: encoded.max_keys.get(),
            },
            recorded_slots: RecordedSlots {
                slots: SlotSet(Box::new(encoded.slots.map(U64::get))),
                division: encoded.division.get(),
            },
        };
        let sound = superblock.layout.is_sound()
            && encoded.member_count.get() as usize <= MAX_DRIVES
            && superblock.owner_page.is_none_or(|at| superblock.layout.data().contains(&at))
            && superblock.position < superblock.members.all.len()
            && superblock.members.all.iter().any(|member| member.weight > 0)
            && own_moved.max(all_moved) <= SLOTS;
        if sound { Ok(superblock) } else { Err(damaged) }
    }

    /// It orders the states that one drive goes through.
    fn recency(&self) -> impl Ord + use<> {
        let moved = (self.members.all[self.position].moved_slots, self.members.moved_slots());
        (self.epoch, self.members.epoch, self.members.losses, moved, self.recency_of_slots())
    }

    /// Under one map, a shard only ever gives slots up.
    pub(super) fn recency_of_slots(&self) -> (u64, usize) {
        self.cluster.map_or((0, 0), |version| (version.epoch, SLOTS - self.recorded_slots.slots.len()))
    }

    /// Takes over what is the same on all drives of a shard.
    pub fn follow(&mut self, newest: &Self) {
        self.members.clone_from(&newest.members);
        self.recorded_slots.clone_from(&newest.recorded_slots);
        (self.cluster, self.when_full) = (newest.cluster, newest.when_full);
    }

    fn read_at(disk: &mut dyn Disk, at: PageNo) -> Result<Self, StoreError> {
        let mut page = [0; PAGE];
        disk.read(at, &mut page)?;
        Self::decode(&page)
    }

    /// What its two places hold now.
    pub(super) fn copies(&self, disk: &mut dyn Disk) -> [Result<Self, StoreError>; 2] {
        Layout::superblocks(self.layout.total_pages).map(|at| Self::read_at(disk, at))
    }

    /// Reads both copies, and takes the newer.
    pub fn read(disk: &mut dyn Disk) -> Result<Self, StoreError> {
        let size = disk.pages();
        if size == PageCount(0) {
            return Err(StoreError::NotFormatted);
        }
        let mut copy = |at| Self::read_at(disk, at);
        let front = copy(Layout::superblocks(size)[0]);
        // A drive that has grown has its second copy where it used to end, and a pointer at its end.
        let formatted = match &front {
            Ok(front) => front.layout.total_pages,
            Err(_) => copy(Layout::superblocks(size)[1]).map_or(size, |end| end.layout.total_pages.min(size)),
        };
        if formatted > size {
            return Err(StoreError::Shrunk { size: size.bytes(), formatted: formatted.bytes() });
        }
        let back = copy(Layout::superblocks(formatted)[1]).and_then(|back| {
            if back.layout.total_pages == formatted { Ok(back) } else { Err(StoreError::NotFormatted) }
        });
        match (front, back) {
            (Err(newer @ StoreError::NewerFormat { .. }), _)
            | (_, Err(newer @ StoreError::NewerFormat { .. })) => Err(newer),
            (Ok(front), Ok(back)) if back.drive == front.drive && back.recency() > front.recency() => {
                Ok(back)
            }
            (Ok(intact), _) | (_, Ok(intact)) => Ok(intact),
            (Err(StoreError::NotFormatted), Err(error)) | (Err(error), _) => Err(error),
        }
    }

    /// As [`read`](Self::read), but fails if another node has the drive. See [`Disk::claim`].
    pub fn claim(disk: &mut dyn Disk, access: Access) -> Result<Self, StoreError> {
        let own = Self::read(disk)?;
        match own.owner_page.filter(|_| disk.needs_an_owner_page()) {
            None => Ok(own),
            // The last owner may have changed it meanwhile.
            Some(at) if disk.claim(at, access)? => Self::read(disk),
            Some(_) => Err(StoreError::Owned),
        }
    }

    /// Whether both copies are intact, though one may be a mount behind.
    pub fn has_two_copies(&self, disk: &mut dyn Disk) -> bool {
        Layout::superblocks(self.layout.total_pages).into_iter().all(|at| self.is_intact_at(disk, at))
    }

    fn is_intact_at(&self, disk: &mut dyn Disk, at: PageNo) -> bool {
        Self::read_at(disk, at).is_ok_and(|found| found.drive == self.drive)
    }

    /// Writes one copy at a time, a damaged one first, so that a crash always leaves one whole.
    pub fn write(&self, disk: &mut dyn Disk) -> Result<(), StoreError> {
        let mut places = Layout::superblocks(self.layout.total_pages);
        if !self.is_intact_at(disk, places[1]) {
            places.reverse();
        }
        let grown_end =
            (disk.pages() > self.layout.total_pages).then(|| Layout::superblocks(disk.pages())[1]);
        for at in places.into_iter().chain(grown_end) {
            disk.write(at, &self.encode())?;
            disk.flush()?;
        }
        Ok(())
    }
}
