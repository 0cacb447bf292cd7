//! A worker's RDMA queues: how many it holds, what they pin, who makes them, and with which settings.

use std::process::Command;

use common::fixture::{EDGE_SIZES, KIB, MIB, Site, assert_holds, connect, random_bytes};
use common::program::{Server, many_descriptors, nvmerail, program_path, run, wait_for};
use common::stalled_node::freeze;
use nvmerail::client::{Client, Operation, Options, RdmaStatus};
use nvmerail::config::{Backend, RdmaConfig};
use rustix::process::Signal;

use crate::guest::{formatted_site, shell};
use crate::network::verbs_objects;

const AUTO: &str = "rdma.shared_receive_queue = 'auto'";
/// `IBV_ACCESS_RELAXED_ORDERING`.
const RELAXED: i64 = 1 << 20;

fn rdma_status(client: &mut Client) -> RdmaStatus {
    client.status().unwrap().shards.remove(0).rdma.unwrap()
}

/// Builds `spy.c`, and has the command load it.
fn spied_on(site: &Site, arguments: &str) -> Command {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/spy.c");
    shell(&format!("[ -e /tmp/spy.so ] || cc -shared -fPIC -o /tmp/spy.so {source}"));
    let mut command = nvmerail(site.folder.path(), &Vec::from_iter(arguments.split_whitespace()));
    command.env("LD_PRELOAD", "/tmp/spy.so");
    command
}

fn serve_spied_on(settings: &str) -> (Site, Server) {
    let site = formatted_site(Backend::Uring, 1, settings);
    let server = Server::of(site.folder.path(), &mut spied_on(&site, "serve --json -c node.toml"));
    (site, server)
}

/// Each call in a log: its name, its thread and its value.
fn calls(log: &str) -> impl Iterator<Item = (&str, &str, i64)> {
    log.lines().filter_map(|line| {
        let mut words = line.split_once("spy: ")?.1.split(' ');
        Some((words.next()?, words.next()?, words.next()?.parse().ok()?))
    })
}

fn values_of(call: &str, log: &str) -> Vec<i64> {
    let values: Vec<_> = calls(log).filter(|found| found.0 == call).map(|found| found.2).collect();
    assert!(!values.is_empty(), "no {call} in:\n{log}");
    values
}

/// Returns how many connections the worker took, and the bytes that each pinned.
fn fill_a_worker(settings: &str) -> (usize, usize) {
    let _turn = many_descriptors();
    let (site, server) = serve_spied_on(settings);
    let options = Options::new().token(site.config.token().unwrap().unwrap());
    let (dial, before) = (|| Client::connect_with(&server.url(), options.clone()), verbs_objects());
    let (pinned_at_start, log_at_start) = (server.process.memory("VmPin"), server.process.log().len());
    let mut clients = Vec::new();
    let refused = loop {
        match dial() {
            Ok(client) => clients.push(client),
            Err(error) => break error,
        }
    };
    assert!(refused.to_string().contains("no room for another connection"), "{refused}");
    let (count, pinned) = (clients.len(), server.process.memory("VmPin") - pinned_at_start);
    println!(
        "{count} connections pinned {} KiB beyond the {} KiB at the start",
        pinned / KIB,
        pinned_at_start / KIB
    );
    let memory = clients[0].status().unwrap().memory.unwrap();
    let rdma = rdma_status(&mut clients[0]);
    assert_eq!(rdma.connections_per_worker, count as u64);
    assert!(memory.client_bytes > pinned as u64, "{memory:?}");
    assert!(rdma.queue_bytes > 0 && memory.fixed_bytes >= (52 << 20) + rdma.queue_bytes, "{memory:?}");
    for _ in 0..3 {
        clients.pop();
        clients.push(wait_for("the free place", || dial().ok()));
    }
    assert!(clients.iter_mut().all(|client| client.stat("absent").unwrap().is_none()));
    drop(clients);
    wait_for("the queue pairs to go", || (verbs_objects() == before).then_some(()));
    assert_eq!(server.process.memory("VmPin"), pinned_at_start);

    let log = server.process.log();
    assert_eq!(values_of("ibv_create_cq", &log).len(), 1);
    let since = &log[log_at_start..];
    for call in ["rdma_create_qp", "ibv_reg_mr_iova2", "rdma_accept", "ibv_destroy_qp", "ibv_dereg_mr"] {
        assert!(values_of(call, since).len() >= count + 3, "{call}");
    }
    let stray = calls(since).find(|(_, thread, _)| *thread != "rdma-setup");
    assert_eq!(stray, None, "only the setup thread may wait for the kernel");
    server.stop();
    (count, pinned / count)
}

#[test]
fn a_worker_fills_its_one_completion_queue_with_small_connections_that_another_thread_sets_up() {
    assert_eq!(fill_a_worker(AUTO), (511, 8 * KIB));
}

#[test]
fn without_a_shared_receive_queue_a_worker_fills_up_the_same_way() {
    let (count, each) = fill_a_worker("rdma.shared_receive_queue = false");
    assert!(count == 170 && each < 700 * KIB, "{count} of {each} bytes");
}

/// Sends a stopped node more requests than a shared queue has receives. Returns whether any found none.
fn burst(settings: &str) -> bool {
    let site = formatted_site(Backend::Uring, 1, settings);
    let server = Server::start(site.folder.path());
    let mut clients: Vec<_> = (0..20).map(|_| server.client(Options::new())).collect();
    for size in EDGE_SIZES.into_iter().filter(|&size| size <= MIB + 1) {
        let value = random_bytes(size as u64, size);
        clients[0].put(size.to_string(), &value).unwrap();
        assert_holds(&mut clients[1], &size.to_string(), &value);
    }
    let not_ready = || shell("rdma statistic show link rxe0/1 | grep -o 'send_rnr_err [0-9]*'");
    let (before, value) = (not_ready(), random_bytes(3900, 3900));
    freeze(&server.process);
    for client in &mut clients {
        for buffer in client.buffers(128, 4 * KIB).unwrap() {
            client.submit(Operation::get(b"3900", buffer));
        }
        client.flush();
    }
    if rdma_is_shared(&server) {
        wait_for("the queue to run empty", || (not_ready() != before).then_some(()));
    }
    server.process.signal(Signal::CONT);
    // Those at the back do not poll meanwhile, and hold up no one.
    for client in &mut clients {
        let done: Vec<_> = std::iter::from_fn(|| client.wait()).collect();
        assert_eq!(done.len(), 128);
        assert!(done.into_iter().all(|done| done.buffer.unwrap()[..done.result.unwrap().len] == value[..]));
    }
    let status = clients[0].status().unwrap().shards.remove(0);
    assert_eq!(
        (status.workers[0].activity.connections, status.rdma.unwrap().failed_completions),
        (20, [].into())
    );
    server.stop();
    not_ready() != before
}

fn rdma_is_shared(server: &Server) -> bool {
    server.status.shards[0].rdma.as_ref().unwrap().shared_receive_queue
}

#[test]
fn a_shared_receive_queue_that_runs_empty_loses_no_request_and_no_connection() {
    assert!(burst(""));
}

#[test]
fn on_soft_roce_auto_gives_each_connection_its_own_receives_which_never_run_out() {
    assert!(!burst(AUTO));
}

#[test]
fn relaxed_ordering_and_the_ack_timeout_reach_the_library_at_each_end() {
    let by_default = RdmaConfig::default().relaxed_ordering;
    let set =
        ("rdma.relaxed_ordering = false\nrdma.ack_timeout = '2s'", "--relaxed-ordering=off --ack-timeout 8s");
    let mut timeouts = Vec::new();
    for ((settings, flags), is_relaxed) in [(("", ""), by_default), (set, false)] {
        let (site, mut server) = serve_spied_on(settings);
        let arguments = format!("status -s {} --token-file token {flags}", server.url());
        let client = run(&mut spied_on(&site, &arguments)).succeeded();
        let said = format!("relaxed ordering {}", if is_relaxed { "on" } else { "off" });
        assert!(String::from_utf8_lossy(&client.stdout).contains(&said));
        server.process.wait_for_log("ibv_destroy_qp");
        for log in [server.process.log(), client.stderr] {
            let flags = values_of("ibv_reg_mr_iova2", &log);
            assert!(flags.iter().all(|flags| (flags & RELAXED != 0) == is_relaxed), "{flags:x?}");
            timeouts.extend(values_of("ibv_destroy_qp", &log));
        }
        server.stop();
    }
    println!("relaxed by default: {by_default}; ACK timeout exponents: {timeouts:?}");
    assert!(timeouts[..2].iter().all(|own| (1..19).contains(own)) && timeouts[2..] == [19, 21]);
}

#[test]
fn a_node_serves_over_rdma_under_a_memlock_limit_that_its_arena_nearly_fills_and_says_what_that_costs() {
    serves_under_a_memlock_limit(6, 8);
    serves_under_a_memlock_limit(64, 68);
}

fn serves_under_a_memlock_limit(arena_mib: usize, limit_mib: usize) {
    let mut site = formatted_site(Backend::Uring, 1, "uring.fixed_buffers = false");
    site.edit(|text| text.replace("32MiB", &format!("{arena_mib}MiB")));
    let mut command = Command::new("prlimit");
    command.args([
        &format!("--memlock={}", limit_mib * MIB),
        "setpriv",
        "--bounding-set=-ipc_lock",
        program_path(),
    ]);
    command.current_dir(site.folder.path()).args(["serve", "--json", "-c", "node.toml"]);
    let server = Server::of(site.folder.path(), &mut command);
    let notes = &server.status.notes;
    assert!(
        notes
            .iter()
            .any(|note| note.contains("RDMA connections") && note.contains(&format!("{limit_mib} MiB"))),
        "{notes:?}"
    );
    let value = random_bytes(1, MIB);
    let mut clients = [(); 8].map(|()| connect(&server.url(), &site.config, Options::new()));
    clients[0].put("key", &value).unwrap();
    assert_holds(&mut clients[7], "key", &value);
    server.stop();
}
