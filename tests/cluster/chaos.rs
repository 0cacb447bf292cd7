//! Four nodes and three members of etcd, each in a network namespace of its own, through kills, pauses and partitions.
//!
//! Porcupine judges the history of clients that race on a few keys, and a ledger that of a heavier load.
//! `NVMERAIL_CHAOS_SECONDS` sets how long it runs.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use common::fixture::KIB;
use common::ledger::Ledger;
use common::program::{Ended, Running, nvmerail, program_path, run, wait_for};
use nvmerail::client::{Client, ErrorKind, Options};
use porcupine_rs::{Model, Operation};
use rustix::process::Signal;
use serde_json::json;

use crate::load::Stop;

const NODES: usize = 4;
const HOSTS: usize = NODES + 3;
/// Set once the test runs in a network namespace of its own.
const INSIDE: &str = "NVMERAIL_CHAOS_INSIDE";
/// The racing clients turn to other keys this often, which keeps each history short.
const TURN: Duration = Duration::from_secs(8);

#[derive(Clone, Debug)]
enum Action {
    /// `None` deletes.
    Write(Option<u64>),
    Read(Option<u64>),
}

#[derive(Clone)]
struct Register;

impl Model for Register {
    type State = Option<u64>;
    type Op = Action;
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(&state: &Self::State, action: &Action) -> (bool, Self::State) {
        match *action {
            Action::Write(value) => (true, value),
            Action::Read(value) => (value == state, state),
        }
    }
}

type History = Vec<(String, Operation<Register>)>;

/// Adds nothing if the operation has certainly had no effect. One in doubt never ends.
fn perform(
    client: &mut Client,
    key: &str,
    write: Option<Option<u64>>,
    began: Instant,
    history: &mut History,
) -> bool {
    let now = || i64::try_from(began.elapsed().as_nanos()).unwrap();
    let call_time = now();
    let outcome = match write {
        Some(Some(value)) => client.put(key, &value.to_le_bytes()).map(|_| Action::Write(Some(value))),
        Some(None) => client.delete(key).map(|_| Action::Write(None)),
        None => client.get(key).map(|found| {
            Action::Read(found.map(|value| u64::from_le_bytes(value.bytes[..].try_into().unwrap())))
        }),
    };
    let (op, return_time) = match (outcome, write) {
        (Ok(action), _) => (action, now()),
        (Err(error), Some(value)) if error.kind() == ErrorKind::OutcomeUnknown => {
            (Action::Write(value), i64::MAX)
        }
        (Err(error), _) => {
            assert!(
                matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Connection | ErrorKind::TimedOut),
                "{error}"
            );
            return false;
        }
    };
    history.push((key.to_owned(), Operation { client_id: None, call_time, return_time, op, metadata: None }));
    true
}

fn race(mut client: Client, began: Instant, is_over: &AtomicBool) -> History {
    let mut history = History::new();
    while !is_over.load(Ordering::Relaxed) {
        let key = format!("raced/{}/{}", began.elapsed().as_secs() / TURN.as_secs(), fastrand::u8(..6));
        let write =
            [None, None, None, Some(Some(fastrand::u64(..))), Some(Some(fastrand::u64(..))), Some(None)]
                [fastrand::usize(..6)];
        perform(&mut client, &key, write, began, &mut history);
        std::thread::sleep(Duration::from_millis(3));
    }
    history
}

fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

fn shell(command: &mut Command, script: &str) {
    run(command.args(["-ec", script])).succeeded();
}

#[derive(Clone, Debug)]
enum Fault {
    Killed(usize),
    Paused(usize),
    /// Each from whom, and to whom.
    Parted(Vec<(usize, usize)>),
}

/// The nodes come first among the hosts. The clients are outside all of them, and reach each.
struct Fleet<'a> {
    folder: &'a Path,
    /// Each holds a namespace open.
    namespaces: Vec<Running>,
    processes: Vec<Option<Running>>,
}

impl<'a> Fleet<'a> {
    fn new(folder: &'a Path, seconds: u64) -> Self {
        shell(
            &mut Command::new("sh"),
            "ip link set lo up; ip link add name hub type bridge; ip address add 192.0.2.100/24 dev hub; ip link set hub up",
        );
        let hold = |_| {
            let mut holder = Running::spawn(Command::new("unshare").args([
                "--net",
                "sh",
                "-c",
                &format!("echo ready >&2; exec sleep {seconds}"),
            ]));
            holder.wait_for_log("ready");
            holder
        };
        let mut fleet = Self {
            folder,
            namespaces: (0..HOSTS).map(hold).collect(),
            processes: (0..HOSTS).map(|_| None).collect(),
        };
        for (host, namespace) in fleet.namespaces.iter().enumerate() {
            shell(
                &mut Command::new("sh"),
                &format!(
                    "ip link add name port{host} type veth peer name wire netns {}; ip link set port{host} master hub up",
                    namespace.id()
                ),
            );
            shell(
                &mut fleet.on(host, "sh"),
                &format!(
                    "ip link set lo up; ip address add {}/24 dev wire; ip link set wire up",
                    address(host)
                ),
            );
        }
        std::fs::write(folder.join("token"), "chaos").unwrap();
        (NODES..HOSTS).for_each(|host| fleet.start(host));
        wait_for("etcd", || fleet.operate(&["init", "--replicas", "2"]).status.filter(|&status| status == 0));
        for host in 0..NODES {
            let (name, listen) = (format!("n{host}"), format!("tcp://{}:7400", address(host)));
            let words = [
                "init",
                &name,
                "--etcd",
                &Self::etcd(),
                "--node",
                &name,
                "--listen",
                &listen,
                "--size",
                "64MiB",
            ];
            run(&mut nvmerail(folder, &words)).succeeded();
            std::fs::copy(folder.join("token"), folder.join(&name).join("token")).unwrap();
            common::fixture::edit_config(&folder.join(&name), |text| {
                format!("moves.rebuild_after = '6s'\n{}", text.replace("128MiB", "32MiB"))
            });
            fleet.start(host);
        }
        fleet.operate(&["rebalance"]).succeeded();
        fleet
    }

    fn etcd() -> String {
        Vec::from_iter((NODES..HOSTS).map(|host| format!("http://{}:2379", address(host)))).join(",")
    }

    fn on(&self, host: usize, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.current_dir(self.folder).args([
            "--net",
            "--target",
            &self.namespaces[host].id().to_string(),
            program,
        ]);
        command
    }

    fn operate(&self, words: &[&str]) -> Ended {
        run(nvmerail(self.folder, &["cluster"]).args(words).args([
            "--etcd",
            &Self::etcd(),
            "--token-file",
            "token",
        ]))
    }

    fn start(&mut self, host: usize) {
        let url = |host, port| format!("http://{}:{port}", address(host));
        let members =
            Vec::from_iter((NODES..HOSTS).map(|host| format!("e{host}={}", url(host, 2380)))).join(",");
        let (clients, peers) = (url(host, 2379), url(host, 2380));
        let (program, words) = match host {
            0..NODES => (program_path(), format!("serve -c n{host}/node.toml")),
            _ => (
                "etcd",
                format!(
                    "--unsafe-no-fsync --name e{host} --initial-cluster {members} --listen-client-urls {clients} \
                 --advertise-client-urls {clients} --listen-peer-urls {peers} --initial-advertise-peer-urls {peers}"
                ),
            ),
        };
        let mut process = Running::spawn(self.on(host, program).args(words.split(' ')));
        if host < NODES {
            process.wait_for_log("ready after");
        }
        self.processes[host] = Some(process);
    }

    /// Packets to an address that no one has vanish without a word.
    fn set(&mut self, fault: &Fault, is_on: bool) {
        match *fault {
            Fault::Killed(host) if is_on => {
                let process = self.processes[host].take().unwrap();
                process.signal(Signal::KILL);
                assert_eq!(process.finish().status, None, "host {host} had ended by itself");
            }
            Fault::Killed(host) => self.start(host),
            Fault::Paused(host) => {
                self.processes[host].as_ref().unwrap().signal(if is_on { Signal::STOP } else { Signal::CONT })
            }
            Fault::Parted(ref links) => {
                for &(from, to) in links {
                    let nud = if is_on { "permanent" } else { "failed" };
                    shell(
                        &mut self.on(from, "sh"),
                        &format!(
                            "ip neighbour replace {} lladdr 02:00:00:00:00:00 nud {nud} dev wire",
                            address(to)
                        ),
                    );
                }
            }
        }
    }
}

/// A partition takes the host from all others or from some, in one direction or both.
fn fault_of(host: usize) -> Fault {
    let (is_whole, directions) = (fastrand::bool(), fastrand::usize(..3));
    let others = (0..HOSTS).filter(|&other| other != host && (is_whole || fastrand::bool()));
    let links = others.flat_map(|other| {
        [(host, other), (other, host)].into_iter().enumerate().filter(|(way, _)| *way != directions)
    });
    [Fault::Killed(host), Fault::Paused(host), Fault::Parted(links.map(|(_, link)| link).collect())]
        [fastrand::usize(..3)]
    .clone()
}

fn sleep_between(least_ms: u64, most_ms: u64) {
    std::thread::sleep(Duration::from_millis(fastrand::u64(least_ms..most_ms)));
}

/// Returns how many faults there were. Every other node's has a second beside it.
fn cause_faults(fleet: &mut Fleet<'_>, time: Duration) -> usize {
    let (end, mut count) = (Instant::now() + time, 0);
    while Instant::now() < end {
        let first = fastrand::usize(..NODES);
        let second = Some(fastrand::usize(..HOSTS)).filter(|&second| second != first && fastrand::bool());
        let faults = Vec::from_iter([first].into_iter().chain(second).map(fault_of));
        for is_on in [true, false] {
            for fault in &faults {
                fleet.set(fault, is_on);
                sleep_between(500, if is_on { 8000 } else { 4000 });
            }
        }
        count += faults.len();
    }
    count
}

#[test]
fn histories_stay_linearizable_through_kills_pauses_and_partitions() {
    let seconds = std::env::var("NVMERAIL_CHAOS_SECONDS").map_or(40, |text| text.parse().unwrap());
    if std::env::var_os(INSIDE).is_none() {
        let mut command = Command::new("timeout");
        command.args([&(seconds + 600_u64).to_string(), "unshare", "--net"]);
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command.arg(std::env::current_exe().unwrap()).args(["--nocapture", "histories_stay_linearizable"]);
        return assert!(command.env(INSIDE, "1").status().unwrap().success());
    }
    let (folder, is_over) = (tempfile::tempdir().unwrap(), AtomicBool::new(false));
    let (mut fleet, began) = (Fleet::new(folder.path(), seconds + 600), Instant::now());
    let token = nvmerail::config::Token::from_file(folder.path().join("token")).unwrap();
    let connect = |host| {
        Client::connect_with(&format!("tcp://{}:7400", address(host)), Options::new().token(token.clone()))
            .unwrap()
    };
    let (mut ledger, mut writer) = (Ledger::new(100, 256 * KIB), connect(0));
    let settle = |fleet: &Fleet<'_>| {
        wait_for("every copy", || {
            let status = fleet.operate(&["status", "--json"]).json();
            (status["short_slots"] == 0 && status["moves"] == json!([]) && status["problems"] == json!([]))
                .then_some(status)
        })
    };
    let (faults, mut history) = std::thread::scope(|scope| {
        let stop = Stop(&is_over);
        let racers = Vec::from_iter(
            (0..NODES).map(connect).map(|client| scope.spawn(|| race(client, began, &is_over))),
        );
        scope.spawn(|| {
            ledger.write(&mut writer, |_| {
                std::thread::sleep(Duration::from_millis(5));
                !is_over.load(Ordering::Relaxed)
            });
        });
        let mut faults = cause_faults(&mut fleet, Duration::from_secs(seconds / 2));
        settle(&fleet);
        fleet.operate(&["replicas", "3"]).succeeded();
        faults += cause_faults(&mut fleet, Duration::from_secs(seconds / 2));
        drop(stop);
        (faults, History::from_iter(racers.into_iter().flat_map(|racer| racer.join().unwrap())))
    });

    let (epoch, mut client) = (settle(&fleet)["epoch"].clone(), connect(0));
    let doubts = ledger.verify(&mut client);
    for key in std::collections::BTreeSet::from_iter(history.iter().map(|(key, _)| key.clone())) {
        assert!(perform(&mut client, &key, None, began, &mut history), "{key} is unavailable");
    }
    let (count, in_doubt) =
        (history.len(), history.iter().filter(|(_, each)| each.return_time == i64::MAX).count());
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    history.into_iter().for_each(|(key, operation)| by_key.entry(key).or_default().push(operation));
    for (key, operations) in &by_key {
        assert!(porcupine_rs::check_operations(operations), "the history of {key} is not linearizable");
    }
    println!(
        "{faults} faults, {epoch} maps, {count} raced operations with {in_doubt} in doubt, {doubts} doubts in the ledger"
    );
}
