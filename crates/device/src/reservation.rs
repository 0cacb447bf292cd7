//! Keeping other nodes off an NVMe-oF namespace, with an exclusive reservation.
//!
//! A reservation outlives a holder that crashes. So the holder keeps changing its key, and a key that
//! stands still is preempted. The target then aborts the old holder's commands and refuses its later
//! ones, so a holder that was only paused can do no harm. Its index would be stale, though, so each
//! change of its key also extends a [`Lease`].
//!
//! Invariants:
//! - A holder's lease is over before another node takes the namespace, even if the target has restarted.
//! - A reservation that another program has made is never preempted.
//! - Once a holder has been preempted, the namespace stays reserved, if only under a key that any node
//!   may take at once. With no reservation, the target would take that holder's writes again.

use crate::lease::{LEASE_TIME, MISSED_RENEWALS, RENEWAL_INTERVAL, Renewable, Renewer, since_boot};
use crate::{IoError, Lease};
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_proto::os_error::{DENIED, spawning};
use nvmerail_sys::host::random;

const REGISTER: u8 = 0x0d;
const REPORT: u8 = 0x0e;
const ACQUIRE: u8 = 0x11;
/// The actions of REGISTER, and its flag.
const REGISTER_KEY: u32 = 0;
const UNREGISTER_KEY: u32 = 1;
const REPLACE_KEY: u32 = 2;
const IGNORE_EXISTING_KEY: u32 = 1 << 3;
/// The actions of ACQUIRE, and the type of reservation.
const PLAIN_ACQUIRE: u32 = 0;
const PREEMPT_AND_ABORT: u32 = 2;
const EXCLUSIVE_ACCESS: u32 = 2 << 8;
/// A fabric's hosts have ids of 128 bits, which need the extended form of the report.
const EXTENDED_REPORT: u32 = 1;
/// The size of that form's header, and of each registrant's entry.
const REPORT_ENTRY: usize = 64;

const INVALID_OPCODE: IoError = IoError::Nvme(0x01);
const INVALID_FIELD: IoError = IoError::Nvme(0x02);
const CONFLICT: IoError = IoError::Nvme(0x83);

#[derive(Clone, Copy)]
pub struct ReservationCommand {
    pub opcode: u8,
    pub word_10: u32,
    pub word_11: u32,
}

/// A way to send I/O commands to one namespace.
pub trait Reservations: Send + 'static {
    /// Blocks until it has ended. `data` has at most 4 KiB.
    fn send(&mut self, command: ReservationCommand, data: &mut [u8]) -> Result<(), IoError>;
}

#[derive(Debug, thiserror::Error)]
pub enum ReservationError {
    #[error("another node has reserved it; stop that node, or correct `drives`")]
    HeldByANode,
    #[error(
        "another program has reserved it, with key {0:#x}; release that reservation, or correct `drives`"
    )]
    HeldByAProgram(u64),
    #[error("{0}")]
    Impossible(&'static str),
    #[error("its reservation cannot be taken ({0}); check the target")]
    Io(#[from] IoError),
    #[error("no thread can renew its reservation {}", spawning(.0))]
    Thread(std::io::Error),
}

/// A mark that all nodes share, then 32 bits for the holder, then 16 that count its renewals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key(u64);

impl Key {
    const MARK: u64 = u64::from_be_bytes(*b"NV\0\0\0\0\0\0");
    const COUNT: u64 = 0xffff;
    /// Holds a namespace for whichever node comes next. No holder is 0.
    const VACANT: Self = Self(Self::MARK);

    fn new(holder: u32) -> Self {
        Self(Self::MARK | u64::from(holder.max(1)) << 16 | u64::from(u16::from_le_bytes(random())))
    }

    fn next(self) -> Self {
        Self(self.0 & !Self::COUNT | (self.0 + 1) & Self::COUNT)
    }

    fn is_of_a_node(self) -> bool {
        self.0 >> 48 == Self::MARK >> 48
    }

    fn has_same_holder(self, other: Self) -> bool {
        self.0 >> 16 == other.0 >> 16
    }
}

struct Report {
    holder: Option<Key>,
    /// Its generation is 0, so no host has registered since the target started.
    is_fresh: bool,
}

/// One host's side of the protocol.
struct Registrant<R> {
    namespace: R,
    key: Key,
    has_preempted: bool,
    lease: Lease,
}

impl<R: Reservations> Registrant<R> {
    fn new(namespace: R, holder: u32) -> Self {
        Self { namespace, key: Key::new(holder), has_preempted: false, lease: Lease::default() }
    }

    fn send(&mut self, opcode: u8, word_10: u32, other: Key) -> Result<(), IoError> {
        let mut keys = [self.key, other].map(|key| key.0.to_le_bytes());
        self.namespace.send(ReservationCommand { opcode, word_10, word_11: 0 }, keys.as_flattened_mut())
    }

    /// The key of whoever holds the reservation.
    fn holder(&mut self) -> Result<Option<Key>, IoError> {
        self.report().map(|report| report.holder)
    }

    fn report(&mut self) -> Result<Report, IoError> {
        let mut report = [0; PAGE];
        let word_10 = narrow(PAGE / 4 - 1);
        self.namespace
            .send(ReservationCommand { opcode: REPORT, word_10, word_11: EXTENDED_REPORT }, &mut report)?;
        let (is_reserved, registrants) = (report[4] != 0, u16::from_le_bytes([report[5], report[6]]));
        let mut entries = report.as_chunks::<REPORT_ENTRY>().0[1..].iter().take(registrants.into());
        let key = entries.find(|entry| entry[2] & 1 == 1).map(|entry| entry.as_chunks().0[1]);
        let holder = is_reserved.then(|| Key(key.map_or(0, u64::from_le_bytes)));
        Ok(Report { holder, is_fresh: report[..4] == [0; 4] })
    }

    /// The key to preempt, if there is one.
    fn dead_holder(&mut self, mut pause: impl FnMut()) -> Result<Option<Key>, ReservationError> {
        let mut held = match self.report().map(|Report { holder, is_fresh }| (holder, is_fresh)) {
            Ok((None, false)) => return Ok(None),
            Ok((Some(held), _)) if !held.is_of_a_node() => {
                return Err(ReservationError::HeldByAProgram(held.0));
            }
            // Our own is from a connection that has broken.
            Ok((Some(held), _)) if held == Key::VACANT || held.has_same_holder(self.key) => {
                return Ok(Some(held));
            }
            // A target that has just started may have forgotten a holder whose lease still runs.
            Ok((held, _)) => held,
            Err(INVALID_OPCODE | INVALID_FIELD) => {
                return Err(ReservationError::Impossible("its target has no reservations"));
            }
            Err(IoError::Os(number)) if DENIED.contains(&number) => {
                return Err(ReservationError::Impossible("reserving it needs root or CAP_SYS_ADMIN"));
            }
            Err(error) => return Err(error.into()),
        };
        for _ in 0..MISSED_RENEWALS {
            pause();
            let report = self.report()?;
            match report.holder {
                None if !report.is_fresh => return Ok(None),
                Some(Key::VACANT) => return Ok(Some(Key::VACANT)),
                Some(now) if Some(now) != held => return Err(ReservationError::HeldByANode),
                now => held = now,
            }
        }
        Ok(held)
    }

    fn acquire(&mut self, pause: impl FnMut()) -> Result<(), ReservationError> {
        let (dead, began) = (self.dead_holder(pause)?, since_boot());
        match self.send(REGISTER, REGISTER_KEY, self.key) {
            // The kernel's driver has one id for the whole machine, so we inherit what a dead process left.
            Err(CONFLICT) => self.send(REGISTER, REPLACE_KEY | IGNORE_EXISTING_KEY, self.key),
            registered => registered,
        }?;
        let outcome = match (self.holder()?, dead) {
            (None, _) => self.send(ACQUIRE, PLAIN_ACQUIRE | EXCLUSIVE_ACCESS, Key(0)),
            (Some(now), Some(dead)) if now == dead => {
                self.send(ACQUIRE, PREEMPT_AND_ABORT | EXCLUSIVE_ACCESS, dead)
            }
            _ => Ok(()),
        };
        // Preempting a key that has just been renewed succeeds, and takes nothing.
        if self.holder()? == Some(self.key) {
            (self.has_preempted, self.lease) = (dead.is_some(), Lease::until(began + LEASE_TIME));
            return Ok(());
        }
        self.release();
        Err(outcome
            .err()
            .filter(|&error| error != CONFLICT)
            .map_or(ReservationError::HeldByANode, Into::into))
    }
}

impl<R: Reservations> Renewable for Registrant<R> {
    fn renew(&mut self) -> bool {
        let (next, began) = (self.key.next(), since_boot());
        if self.send(REGISTER, REPLACE_KEY, next).is_ok() {
            self.key = next;
            self.lease.move_end(began + LEASE_TIME);
            return true;
        }
        match self.holder() {
            // This renewal, or an earlier one, may have been carried out and only its reply lost.
            Ok(Some(held)) if held == self.key || held == next => self.key = held,
            Ok(_) => {
                self.lease.end();
                return false;
            }
            // The lease runs out if this goes on.
            Err(_) => {}
        }
        true
    }

    fn release(&mut self) {
        let action = if self.has_preempted { REPLACE_KEY } else { UNREGISTER_KEY };
        let _ = self.send(REGISTER, action, Key::VACANT);
    }
}

/// `holder` stays the same when a node opens a drive again, so that it need not wait for itself.
pub fn acquire(namespace: impl Reservations, holder: u32) -> Result<Renewer, ReservationError> {
    let mut registrant = Registrant::new(namespace, holder);
    registrant.acquire(|| std::thread::sleep(RENEWAL_INTERVAL))?;
    Renewer::start(registrant.lease.clone(), registrant).map_err(ReservationError::Thread)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;

    /// A namespace's reservation, as the NVMe base specification describes it.
    #[derive(Default)]
    struct Target {
        /// By host.
        keys: BTreeMap<u8, u64>,
        holder: Option<u8>,
        generation: u8,
        loses_a_reply: bool,
    }

    struct Host(u8, Arc<Mutex<Target>>);

    impl Reservations for Host {
        fn send(&mut self, command: ReservationCommand, data: &mut [u8]) -> Result<(), IoError> {
            let (host, target) = (self.0, &mut *self.1.lock());
            let [current, other] = [0, 1].map(|at| u64::from_le_bytes(data.as_chunks().0[at]));
            let own = target.keys.get(&host).copied();
            match (command.opcode, command.word_10 & 0xf) {
                (REPORT, _) => {
                    data[0] = target.generation;
                    (data[4], data[5]) = (2 * u8::from(target.holder.is_some()), narrow(target.keys.len()));
                    for (entry, (host, key)) in data.chunks_mut(REPORT_ENTRY).skip(1).zip(&target.keys) {
                        entry[2] = u8::from(target.holder == Some(*host));
                        entry[8..16].copy_from_slice(&key.to_le_bytes());
                    }
                }
                (REGISTER, REGISTER_KEY) if own.is_none() => _ = target.keys.insert(host, other),
                (REGISTER, action) if action & IGNORE_EXISTING_KEY != 0 => {
                    _ = target.keys.insert(host, other)
                }
                _ if own != Some(current) => return Err(CONFLICT),
                (REGISTER, REPLACE_KEY) => _ = target.keys.insert(host, other),
                (REGISTER, UNREGISTER_KEY) => {
                    target.keys.remove(&host);
                    target.holder.take_if(|holder| *holder == host);
                }
                (ACQUIRE, PLAIN_ACQUIRE) if target.holder.is_none() => target.holder = Some(host),
                (ACQUIRE, PREEMPT_AND_ABORT) => {
                    target.keys.retain(|_, key| *key != other);
                    target.holder =
                        target.holder.map(|old| if target.keys.contains_key(&old) { old } else { host });
                }
                _ => return Err(CONFLICT),
            }
            target.generation = target.generation.saturating_add((command.opcode == REGISTER).into());
            if std::mem::take(&mut target.loses_a_reply) { Err(IoError::TimedOut) } else { Ok(()) }
        }
    }

    fn registrant(target: &Arc<Mutex<Target>>, host: u8, holder: u32) -> Registrant<Host> {
        Registrant::new(Host(host, Arc::clone(target)), holder)
    }

    fn reserved() -> (Arc<Mutex<Target>>, Registrant<Host>) {
        let target = Arc::new(Mutex::new(Target { generation: 1, ..Target::default() }));
        let mut first = registrant(&target, 1, 1);
        first.acquire(|| panic!("it waited for a free namespace")).unwrap();
        (target, first)
    }

    #[test]
    fn a_holder_that_renews_is_left_alone_even_by_a_machine_with_its_host_id() {
        for host in [1, 2] {
            let (target, mut first) = reserved();
            let refusal = registrant(&target, host, 2).acquire(|| assert!(first.renew()));
            assert!(matches!(refusal, Err(ReservationError::HeldByANode)) && first.renew());
            first.release();
            assert!(target.lock().keys.is_empty());
        }
    }

    #[test]
    fn a_holder_that_stands_still_is_preempted_and_learns_of_it() {
        for host in [1, 2] {
            let ((target, mut first), mut pauses) = (reserved(), 0);
            let mut second = registrant(&target, host, 2);
            second.acquire(|| pauses += 1).unwrap();
            assert!(pauses == MISSED_RENEWALS && !first.renew());
            assert!(first.lease.is_over() && !second.lease.is_over());
            first.release();
            assert!(second.renew() && target.lock().holder == Some(host));
        }
    }

    #[test]
    fn a_preempted_holder_stays_shut_out_after_its_successors_have_stopped() {
        let (target, _paused) = reserved();
        for host in 2..5 {
            let mut successor = registrant(&target, host, host.into());
            successor.acquire(|| assert_eq!(host, 2, "it waited for a node that has stopped")).unwrap();
            successor.release();
            let target = target.lock();
            assert_eq!((target.holder, target.keys.len()), (Some(host), 1));
        }
    }

    #[test]
    fn a_node_that_reconnects_does_not_wait_for_itself() {
        let (target, first) = reserved();
        let mut again = Registrant { key: first.key.next().next(), ..registrant(&target, 2, 1) };
        again.acquire(|| panic!("it waited")).unwrap();
        assert_eq!(target.lock().holder, Some(2));
    }

    #[test]
    fn a_lease_that_a_restarted_target_has_forgotten_is_waited_out() {
        let ((target, _first), mut pauses) = (reserved(), 0);
        *target.lock() = Target::default();
        registrant(&target, 2, 2).acquire(|| pauses += 1).unwrap();
        assert!(RENEWAL_INTERVAL * pauses > LEASE_TIME);
    }

    #[test]
    fn another_program_s_reservation_is_never_taken() {
        let target =
            Arc::new(Mutex::new(Target { keys: [(1, 7)].into(), holder: Some(1), ..Target::default() }));
        let refusal = registrant(&target, 2, 2).acquire(|| ());
        assert!(
            matches!(refusal, Err(ReservationError::HeldByAProgram(7))) && target.lock().holder == Some(1)
        );
    }

    #[test]
    fn a_lost_reply_does_not_lose_the_reservation_but_a_restart_of_the_target_does() {
        let (target, mut first) = reserved();
        target.lock().loses_a_reply = true;
        assert!((0..=Key::COUNT + 1).all(|_| first.renew()) && first.key.has_same_holder(Key::new(1)));
        *target.lock() = Target::default();
        assert!(!first.renew());
    }
}
