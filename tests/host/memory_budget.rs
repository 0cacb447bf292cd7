//! The memory budget: nothing that clients do takes a node past it, or keeps it from starting again.

use std::process::{Command, Stdio};

use common::fixture::{MIB, Site, assert_holds, random_bytes};
use common::program::{Server, nvmerail, program_path, run, wait_for};
use common::resp::{Redis, Reply, encode, with_redis};
use nvmerail::client::{Client, ErrorKind, MAX_KEY, MemoryStatus, Operation, Options};
use nvmerail::config::WhenFull;
use nvmerail::node::{Node, Scaffold};

/// Its index has space for more of the longest keys than the memory in these tests has.
fn roomy() -> Scaffold {
    with_redis().workers(1).drives(1).drive_size(1 << 30).max_keys(2_000_000)
}

/// `serve` under a limit that `ulimit` sets with this option.
fn limited(site: &Site, option: &str, mib: usize) -> Command {
    let mut command = Command::new("bash");
    let line = format!("ulimit {option} {} && exec \"$0\" serve --json -c node.toml", mib * 1024);
    command.current_dir(site.folder.path()).args(["-c", &line, program_path()]).stdin(Stdio::null());
    command
}

fn long_key(number: usize) -> Vec<u8> {
    format!("{number:0MAX_KEY$}").into_bytes()
}

/// Stores empty values under 1,000 new keys. Returns how many were refused.
fn store_keys(client: &mut Client, first: usize) -> usize {
    for (number, buffer) in (first..).zip(client.buffers(1000, 1).unwrap()) {
        client.submit(Operation::put(&long_key(number), buffer, 0));
    }
    let refusals = std::iter::from_fn(|| client.wait()).filter_map(|done| done.result.err());
    refusals
        .inspect(|error| {
            assert!(error.kind() == ErrorKind::Full && error.to_string().contains("memory budget"), "{error}")
        })
        .count()
}

fn memory(client: &mut Client) -> MemoryStatus {
    client.status().unwrap().memory.unwrap()
}

#[test]
fn under_an_rlimit_a_store_refuses_new_keys_and_says_so_and_starts_again() {
    for (option, words, mib) in [("-v", "ulimit -v", 200), ("-d", "ulimit -d", 200), ("-d", "ulimit -d", 64)]
    {
        let (site, mut next, mut stored) = (Site::new(&roomy()), 0, 0);
        for _ in 0..3 {
            let server = Server::of(site.folder.path(), &mut limited(&site, option, mib));
            let mut client = server.client(Options::new());
            assert_eq!(server.status.drives().map(|drive| drive.keys).sum::<u64>(), stored as u64);
            let mut refused = 0;
            while refused == 0 {
                refused = store_keys(&mut client, next);
                (next, stored) = (next + 1000, stored + 1000 - refused);
            }
            let memory = memory(&mut client);
            assert!(
                memory.index_is_full && memory.source.contains(words) && stored > 100 * mib,
                "{memory:?}"
            );
            let status = run(&mut nvmerail(site.folder.path(), &["status", "-s", &server.url()])).succeeded();
            assert!(String::from_utf8_lossy(&status.stdout).contains("new keys are refused"));
            client.put(long_key(0), b"").unwrap();
            assert!(client.delete(long_key(1)).unwrap());
            client.put(long_key(1), b"").unwrap();
            server.stop();
        }
        if mib > 80 {
            run(&mut limited(&site, option, 80)).failed(1, &["has more keys than fit in", words]);
        }
    }
}

#[test]
fn at_its_budget_a_cache_evicts_the_oldest_keys() {
    let mut site = Site::new(&roomy().when_full(WhenFull::Evict));
    site.config.memory.budget = Some(48 << 20);
    let (_node, mut client) = site.start();
    (0..20).for_each(|round| assert_eq!(store_keys(&mut client, 1000 * round), 0));
    let memory = memory(&mut client);
    assert!(memory.index_is_full && memory.index_bytes <= memory.index_limit_bytes, "{memory:?}");
    assert!(memory.fixed_bytes + memory.index_limit_bytes + memory.client_limit_bytes <= 48 << 20);
    assert!(client.stat(long_key(0)).unwrap().is_none() && client.stat(long_key(19_999)).unwrap().is_some());
}

#[test]
fn a_budget_that_cannot_be_kept_is_refused_with_the_fix() {
    let mut site = Site::new(&with_redis());
    for (budget, words) in [(20 << 20, "lower `memory.per_worker`"), (1 << 50, "does not fit in")] {
        site.config.memory.budget = Some(budget);
        let error = Node::start(&site.config).unwrap_err();
        assert!(error.is_bad_config() && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn clients_that_stall_inside_large_commands_cost_only_themselves() {
    let mut site = Site::new(&with_redis().workers(1));
    site.edit(|text| text.replace("16MiB", "128MiB"));
    let server = Server::of(site.folder.path(), &mut limited(&site, "-v", 512));
    let (mut client, value) = (server.client(Options::new()), random_bytes(1, 8 * MIB));
    client.put("good", &value).unwrap();
    let connect = || Redis::among(&server.status.shards[0].listen);
    let mget = encode(&[vec![b"MGET".to_vec()], vec![vec![b'k'; 1000]; 4000]].concat());
    let (most, end) = mget.split_at(mget.len() - 10);
    let mut stalled: Vec<_> = (0..200).map(|_| connect()).inspect(|redis| redis.send(most)).collect();

    wait_for("the node to have read that much", || {
        let memory = memory(&mut client);
        assert!(memory.client_bytes <= memory.client_limit_bytes, "{memory:?}");
        (memory.client_refusals > 0).then_some(())
    });
    assert_holds(&mut client, "good", &value);
    assert_eq!(connect().ask("GET good"), Reply::Bulk(value));
    let is_refused = |redis: &mut Redis| {
        redis.send(end);
        matches!(redis.reply(), Reply::Error(text) if text.starts_with("OOM"))
    };
    assert!(stalled[190..].iter_mut().any(is_refused));
    drop(stalled);
    // The worker keeps its tables for the requests of 200 connections, which take about half of this.
    wait_for("their memory", || (memory(&mut client).client_bytes < 32 << 20).then_some(()));
    let mut redis = connect();
    redis.send(&mget);
    assert_eq!(redis.reply().items().len(), 4000);
}

#[test]
fn clients_that_read_no_replies_stay_within_the_budget() {
    let site = Site::new(&with_redis().workers(1));
    let server = Server::of(site.folder.path(), &mut limited(&site, "-v", 256));
    let (mut client, value) = (server.client(Options::new()), random_bytes(1, 4096));
    client.put("small", &value).unwrap();
    let connect = || Redis::among(&server.status.shards[0].listen);
    let gets = b"GET small\r\n".repeat(2000);
    let deaf: Vec<_> = (0..200).map(|_| connect()).inspect(|redis| redis.send(&gets)).collect();
    for _ in 0..200 {
        assert_holds(&mut client, "small", &value);
        let memory = memory(&mut client);
        assert!(memory.client_bytes <= memory.client_limit_bytes, "{memory:?}");
    }
    drop(deaf);
    server.stop();
}

/// A node with two drives that hold 40,000 of the longest keys.
fn with_keys_on_two_drives() -> Site {
    let mut site = Site::new(&roomy().drives(2).drive_size(256 << 20).max_keys(300_000));
    site.config.memory.budget = Some(300 << 20);
    let (_node, mut client) = site.start();
    assert!((0..40).all(|thousands| store_keys(&mut client, thousands * 1000) == 0));
    site
}

#[test]
fn a_drive_that_comes_back_gives_up_the_memory_of_its_old_index() {
    let site = with_keys_on_two_drives();
    let mut serve = nvmerail(site.folder.path(), &["serve", "--json", "-c", "node.toml"]);
    // Or glibc may keep the top of a thread's heap, up to 64 MiB, which would hide an index this small.
    serve.env("GLIBC_TUNABLES", "glibc.malloc.trim_threshold=131072:glibc.malloc.mxfast=0");
    let server = Server::of(site.folder.path(), &mut serve);
    let mut client = server.client(Options::new());
    let resident = || server.process.memory("RssAnon") as u64;
    let (before, index) = (resident(), memory(&mut client).index_bytes);
    for times in 1..=2 {
        let swap = "for drive in drive-?.img; do cp $drive next && mv next $drive; done";
        run(Command::new("bash").current_dir(site.folder.path()).args(["-ec", swap])).succeeded();
        wait_for("both to come back", || {
            client.status().unwrap().drives().all(|drive| drive.remounts == times).then_some(())
        });
        assert_eq!(memory(&mut client).index_bytes, index);
        assert!(resident() < before + index / 4, "{} after {before}, with an index of {index}", resident());
    }
}

#[test]
fn a_few_new_keys_after_a_restart_leave_no_second_copy_of_the_index_in_memory() {
    let site = with_keys_on_two_drives();
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    let (before, index) = (server.process.memory("RssAnon") as u64, memory(&mut client).index_bytes);
    assert!((40..44).all(|thousands| store_keys(&mut client, thousands * 1000) == 0));
    let growth = (server.process.memory("RssAnon") as u64).saturating_sub(before);
    assert!(growth < index / 2, "a tenth more keys took {growth} bytes, beside an index of {index}");
}

#[test]
fn a_drive_that_is_missing_at_the_start_keeps_its_share_of_the_budget() {
    let site = with_keys_on_two_drives();
    let shares = || Vec::from_iter(site.start().0.status().drives().map(|drive| drive.index_limit_bytes));
    let usual = shares();
    std::fs::remove_file(site.folder.path().join("drive-1.img")).unwrap();
    let degraded = shares();
    assert!(
        usual.iter().zip(&degraded).all(|(&usual, &now)| usual.abs_diff(now) < MIB as u64),
        "{usual:?} {degraded:?}"
    );
}
