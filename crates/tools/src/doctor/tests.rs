//! Each cause of lost bandwidth, planted in the sysfs tree of a sound server.

use super::this_process::Unavailable;
use super::*;
use nvmerail_device::admin::{Geometry, Smart};
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::arp::Subnet;
use nvmerail_sys::host::fake::{Board, Bridge, GEN4_X4, GEN4_X16, GEN5_X4, GEN5_X16};
use nvmerail_sys::host::flow_control::Priorities;
use nvmerail_sys::host::pci::Speed;

const QUEUE: &str = "block/nvme0n1/queue";
const PORT: &str = "class/infiniband/rdma-lo/ports/1";

/// Four drives under a switch and a NIC on node 1. The NIC is `lo`, since a config names it by an address.
struct Server {
    board: Board,
    switch: Bridge,
    drive: PciAddress,
    nic: PciAddress,
    process: Process,
    probes: Probes,
    settings: &'static str,
    listen: &'static str,
    cpus: &'static str,
    drives: usize,
}

impl Server {
    fn new() -> Self {
        let mut board = Board::new();
        let switch = board.switch(1, GEN4_X16);
        let drive = [(); 4].map(|()| board.drive_under(&switch, GEN4_X4))[0];
        let nic = board.nic("lo", 1, GEN5_X16, 400);
        board.write("bus/pci/drivers/vfio-pci/bind", "");
        let process = Process {
            cpus: (0..16).collect(),
            cgroup: "/system.slice/node.service".to_owned(),
            lockable_bytes: None,
            uring: Ok(()),
            shim: Ok("SPDK".to_owned()),
            crc: vec![("SSE 4.2", true)],
            controllers: Vec::new(),
            smart: |_| Some(Smart::default()),
        };
        let probes = Probes {
            geometry: |_| Some(Geometry { sector_bytes: 4096, ..Geometry::default() }),
            pfc: |_| Ok(Priorities(0b1001)),
            subnets: Ok(vec![subnet("lo", [192, 0, 2, 1]), subnet("eth9", [198, 51, 100, 1])]),
        };
        Self {
            board,
            switch,
            drive,
            nic,
            process,
            probes,
            settings: "",
            listen: "rdma://127.0.0.1:1",
            cpus: "[4, 5]",
            drives: 4,
        }
    }

    fn examine(&self, has_config: bool) -> Report {
        let (Self { settings, listen, cpus, .. }, topology) = (self, self.board.topology());
        let drives: Vec<_> = (0..self.drives).map(|number| format!("serial:S{number}")).collect();
        let text =
            format!("{settings}\n[[shard]]\nlisten = ['{listen}']\ncpus = {cpus}\ndrives = {drives:?}");
        let config = Config::parse(&text, "node.toml").unwrap();
        Report::of(
            Survey::take(&topology, &self.process, &self.probes, has_config.then_some(&config)).unwrap(),
        )
    }
}

fn subnet(interface: &str, address: [u8; 4]) -> Subnet {
    Subnet { interface: interface.to_owned(), address: address.into(), netmask: [255, 255, 255, 0].into() }
}

/// Moves `eth9`, which no shard uses, into the NIC's subnet. The settings are for `all`, `lo` and `eth9`.
fn share_a_subnet(server: &mut Server, ignore: [u8; 3], announce: [u8; 3]) {
    server.probes.subnets.as_mut().unwrap()[1] = subnet("eth9", [192, 0, 2, 9]);
    for (index, place) in ["all", "lo", "eth9"].iter().enumerate() {
        server.board.write(&format!("sysctl/net/ipv4/conf/{place}/arp_ignore"), ignore[index]);
        server.board.write(&format!("sysctl/net/ipv4/conf/{place}/arp_announce"), announce[index]);
    }
}

fn set_ecn(server: &Server, on: Priorities) {
    for (role, priority) in ["np", "rp"].into_iter().flat_map(|role| (0..8).map(move |it| (role, it))) {
        server.board.write(&format!("class/net/lo/ecn/roce_{role}/enable/{priority}"), on.0 >> priority & 1);
    }
}

fn findings(report: &Report) -> Vec<&Check> {
    report.checks.iter().filter(|check| check.status != Status::Ok).collect()
}

#[test]
fn a_sound_server_passes_every_check_and_is_drawn_with_its_ceiling() {
    let report = Server::new().examine(true);
    assert!(findings(&report).is_empty() && report.outcome().is_ok(), "{report}");
    assert!(report.to_string().lines().last().unwrap().starts_with("verdict: OK ("), "{report}");
    let drawn = "\
NUMA node 0: CPUs 0,1,2,3,8,9,10,11, 2 GiB of hugepages
NUMA node 1: CPUs 4,5,6,7,12,13,14,15, 2 GiB of hugepages
├─ switch at 0000:02:00.0: PCIe 16 GT/s x16 (29.3 GiB/s)
│  ├─ drive nvme0n1 at 0000:04:00.0: Example 7680, serial S0, driver nvme, PCIe 16 GT/s x4 (7.34 GiB/s)
";
    let ceiling = "\
└─ NIC lo at 0000:0c:00.0: rdma-lo, 400 Gb/s, MTU 4200, PCIe 32 GT/s x16 (58.7 GiB/s)

shard 0 on NUMA node 1: 4 drives, 1 NIC; ceiling 29.3 GiB/s, set by the PCIe link of drive serial:S0 (16 GT/s x4), and 3 more
";
    assert!(report.to_string().contains(drawn) && report.to_string().contains(ceiling), "{report}");
}

#[test]
fn the_nic_sets_the_ceiling_once_the_drives_are_faster() {
    let mut server = Server::new();
    server.drives += [(); 4].map(|()| server.board.drive(1, GEN4_X4)).len();
    for has_config in [true, false] {
        let ceiling = server.examine(has_config).shards.remove(0).ceiling.unwrap();
        assert_eq!(ceiling.to_string(), "46.6 GiB/s, set by the rate of NIC lo");
    }
}

type Fault = (&'static str, Status, &'static str, &'static str, fn(&mut Server));

/// The check, its status, a part of what it finds and of its fix, and how to plant it.
const FAULTS: &[Fault] = &[
    ("pcie_link", Status::Fail, "serial:S0 is downtrained to 16 GT/s x2", "setpci -s 0000:03:00.0", |s| {
        s.board.set_speed(s.drive, "current", Speed { width: 2, ..GEN4_X4 })
    }),
    ("pcie_link", Status::Warn, "all that its slot can do", "32 GT/s x4", |s| {
        s.board.set_speed(s.drive, "max", GEN5_X4)
    }),
    (
        "pcie_link",
        Status::Fail,
        "the uplink of 0000:02:00.0, above drive serial:S0, is downtrained",
        "setpci -s 0000:01:00.0",
        |s| {
            s.drives = 1;
            s.board.set_speed(s.switch.address, "current", Speed { gt_per_s: 8.0, width: 16 });
        },
    ),
    (
        "shared_uplink",
        Status::Fail,
        "can move 36.7 GiB/s, and share the uplink of 0000:02:00.0",
        "lspci -tv",
        |s| {
            s.board.drive_under(&s.switch, GEN4_X4);
            s.drives = 5;
        },
    ),
    ("pcie_errors", Status::Warn, "51 correctable", "lspci -vvv -s 0000:04:00.0", |s| {
        s.board.count_errors(s.drive, 51, 0)
    }),
    ("pcie_errors", Status::Fail, "NIC lo has had 0 correctable and 1 uncorrectable", "reseat", |s| {
        s.board.count_errors(s.nic, 0, 1)
    }),
    ("iommu_translation", Status::Warn, "serial:S0", "iommu=pt", |s| {
        s.board.write(&format!("bus/pci/devices/{}/iommu_group/type", s.drive), "DMA-FQ")
    }),
    ("iommu_group", Status::Warn, "with 0000:0c:00.0, which mlx5_core has", "driverctl", |s| {
        [s.drive, s.nic].iter().for_each(|&device| s.board.join_iommu_group(device, 99))
    }),
    ("numa", Status::Fail, "drive serial:S4 is on node 0", "node.toml", |s| {
        s.board.drive(0, GEN4_X4);
        s.drives = 5;
    }),
    ("numa", Status::Fail, "the worker on CPU 2 is on node 0", "`cpus` of node 1", |s| s.cpus = "[2]"),
    (
        "hugepages",
        Status::Warn,
        "NUMA node 1 has 100 hugepages of 2 MiB and needs 128; node 0 has 1024",
        "nvmerail host setup -c node.toml",
        |s| s.board.reserve(1, 100),
    ),
    ("hugepages", Status::Warn, "transparent", "memory.pages", |s| s.settings = "memory.pages = 'thp'"),
    ("hyperthreads", Status::Warn, "CPUs [4, 12] share a core", "lscpu -e", |s| s.cpus = "[4, 12]"),
    ("governor", Status::Warn, "1 CPU is powersave", "echo performance", |s| {
        s.board.write("devices/system/cpu/cpu5/cpufreq/scaling_governor", "powersave")
    }),
    (
        "cpu_quota",
        Status::Fail,
        "/system.slice has a quota of 1.50 CPUs",
        "echo max >/sys/fs/cgroup/system.slice/cpu.max",
        |s| s.board.write("fs/cgroup/system.slice/cpu.max", "150000 100000"),
    ),
    (
        "cpu_quota",
        Status::Warn,
        "4.00 CPUs",
        "echo -1 >/sys/fs/cgroup/cpu/system.slice/cpu.cfs_quota_us",
        |s| {
            s.board.write("fs/cgroup/cpu/system.slice/cpu.cfs_quota_us", 400_000);
            s.board.write("fs/cgroup/cpu/system.slice/cpu.cfs_period_us", 100_000);
        },
    ),
    (
        "io_quota",
        Status::Warn,
        "limits disk 259:0 to riops=400",
        "wiops=max >/sys/fs/cgroup/system.slice/io.max",
        |s| s.board.write("fs/cgroup/system.slice/io.max", "259:0 rbps=max wbps=max riops=400 wiops=max"),
    ),
    ("drives", Status::Fail, "serial:S4 was not found", "`drives`", |s| s.drives = 5),
    ("drives", Status::Fail, "has no driver", "echo 0000:04:00.0 >", |s| {
        s.board.remove(&format!("bus/pci/devices/{}/driver", s.drive))
    }),
    (
        "split_requests",
        Status::Warn,
        "in 9, since max_sectors_kb is 128",
        "echo 2048 >/sys/block/nvme0n1/queue/max_sectors_kb",
        |s| s.board.write(&format!("{QUEUE}/max_sectors_kb"), 128),
    ),
    ("poll_queues", Status::Warn, "nvme0n1", "nvme.poll_queues=16", |s| {
        s.board.write(&format!("{QUEUE}/io_poll"), 0)
    }),
    ("poll_queues", Status::Warn, "of nvme1n1, such as those on CPUs [4, 5]", "nvme.poll_queues=16", |s| {
        s.board.set_poll_queues(1, 2)
    }),
    ("poll_queues", Status::Warn, "workers share", "the drive has too few queues", |s| {
        s.board.set_poll_queues(1, 8);
        s.board.write("module/nvme/parameters/poll_queues", 16);
    }),
    ("sector_format", Status::Fail, "nvme2n1 has sectors of 512 B with 8 B", "id-ns -H /dev/nvme2n1", |s| {
        s.probes.geometry = |name| {
            Some(Geometry {
                sector_bytes: 512,
                metadata_bytes: 8 * u32::from(name == "nvme2n1"),
                ..Geometry::default()
            })
        }
    }),
    ("write_unit", Status::Warn, "of 64 KiB (NPWG 64 KiB, NPWA none, NOIOB none)", "small values", |s| {
        s.drives = 1;
        s.probes.geometry = |_| Some(Geometry { write_granularity_bytes: 64 << 10, ..Geometry::default() });
    }),
    (
        "nic_arp",
        Status::Warn,
        ": eth9 has arp_ignore = 0",
        "echo 1 >/proc/sys/net/ipv4/conf/eth9/arp_ignore ",
        |s| share_a_subnet(s, [0, 1, 0], [2, 0, 0]),
    ),
    (
        "nic_arp",
        Status::Warn,
        ": lo has arp_announce = 1",
        "echo 2 >/proc/sys/net/ipv4/conf/lo/arp_announce ",
        |s| share_a_subnet(s, [1, 0, 0], [1, 0, 2]),
    ),
    (
        "nic_arp",
        Status::Warn,
        "lo has arp_ignore = 3",
        "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore;",
        |s| share_a_subnet(s, [3, 1, 1], [2, 2, 2]),
    ),
    ("nic_flow_control", Status::Warn, "PFC off, and ECN off", "dcb pfc set dev lo", |s| {
        s.probes.pfc = |_| Ok(Priorities(0));
        set_ecn(s, Priorities(0));
    }),
    ("nic_flow_control", Status::Warn, "PFC on for priority 3, and ECN not shown", "usually 104", |s| {
        s.probes.pfc = |_| Ok(Priorities(0b1000))
    }),
    ("io_scheduler", Status::Warn, "mq-deadline", "echo none >/sys/block/nvme0n1/queue/scheduler", |s| {
        s.board.write(&format!("{QUEUE}/scheduler"), "none [mq-deadline]")
    }),
    ("temperature", Status::Fail, "is at 81 °C", "fan", |s| {
        s.board.write("block/nvme0n1/../hwmon0/temp1_input", 80_850)
    }),
    ("temperature", Status::Warn, "heat has slowed it down", "fan", |s| {
        s.process.smart =
            |name| Some(Smart { heavy_throttlings: (name == "nvme2").into(), ..Smart::default() })
    }),
    ("smart", Status::Fail, "its reliability is degraded", "nvme smart-log /dev/nvme1", |s| {
        s.process.smart =
            |name| Some(Smart { critical_warning: 4 * u64::from(name == "nvme1"), ..Smart::default() })
    }),
    ("nic_rate", Status::Fail, "NIC lo is down", "ip link set dev lo up", |s| {
        s.board.write(&format!("{PORT}/state"), "1: DOWN")
    }),
    (
        "nic_rate",
        Status::Warn,
        "at 100 Gb/s, and another of its model at 400",
        "ethtool -s lo speed 400000",
        |s| {
            s.board.nic("eth1", 0, GEN5_X16, 400);
            s.board.write("class/net/lo/speed", 100_000);
        },
    ),
    ("nic_rate", Status::Warn, "carries only 29.3 GiB/s", "slot", |s| {
        ["current", "max"].iter().for_each(|which| s.board.set_speed(s.nic, which, GEN4_X16))
    }),
    ("nic_mtu", Status::Warn, "an MTU of 1500", "ip link set dev lo mtu 4200", |s| {
        s.board.write("class/net/lo/mtu", 1500)
    }),
    ("nic_congestion", Status::Warn, "np_cnp_sent 7", "rdma.traffic_class", |s| {
        s.board.write(&format!("{PORT}/hw_counters/np_cnp_sent"), 7)
    }),
    ("nic_errors", Status::Warn, "symbol_error 3", "cable", |s| {
        s.board.write(&format!("{PORT}/counters/symbol_error"), 3)
    }),
    (
        "memlock",
        Status::Fail,
        "may lock 8 MiB, and the workers' arenas need 512 MiB",
        "--memlock=unlimited",
        |s| s.process.lockable_bytes = Some(8 << 20),
    ),
    (
        "memlock",
        Status::Warn,
        "RDMA connections that they can hold 266.5 MiB more",
        "--memlock=unlimited",
        |s| s.process.lockable_bytes = Some(600 << 20),
    ),
    ("memlock", Status::Warn, "sends over TCP will copy", "--memlock=unlimited", |s| {
        (s.settings, s.listen) = ("insecure = true", "rdma://127.0.0.1:1', 'tcp://192.0.2.1:2");
        s.process.lockable_bytes = Some(1 << 40)
    }),
    ("io_uring", Status::Warn, "forbidden", "kernel.io_uring_disabled=0", |s| {
        s.process.uring = Err(Unavailable("forbidden".to_owned()))
    }),
    ("spdk_shim", Status::Warn, "no such file", "make -C spdk", |s| {
        s.process.shim = Err(Unavailable("no such file".to_owned()))
    }),
    ("vfio", Status::Warn, "the IOMMU is off", "intel_iommu=on", |s| {
        s.board.remove(&format!("bus/pci/devices/{}/iommu_group", s.drive))
    }),
    ("vfio", Status::Fail, "serial:S0 is bound to vfio-pci", "nvmerail host setup", |s| {
        s.settings = "backend = 'uring'";
        s.board.bind(s.drive, "vfio-pci");
    }),
    ("crc_instructions", Status::Fail, "lacks SSE 4.2", "host-passthrough", |s| s.process.crc[0].1 = false),
];

#[test]
fn each_planted_fault_is_found_alone_with_a_fix_that_a_shell_can_read() {
    for &(name, status, found, fix, plant) in FAULTS {
        let mut server = Server::new();
        plant(&mut server);
        let report = server.examine(true);
        let [check] = findings(&report)[..] else { panic!("{name}, {found}:\n{report}") };
        let command = check.fix.as_ref().unwrap();
        assert!(
            (check.name, check.status) == (name, status)
                && check.found.contains(found)
                && command.contains(fix),
            "{found}:\n{check}"
        );
        assert_eq!((report.outcome().is_err(), report.verdict), (status == Status::Fail, status));
        assert!(
            std::process::Command::new("sh").args(["-n", "-c", command]).status().unwrap().success(),
            "{command}"
        );
    }
}

#[test]
fn small_pages_cut_a_record_in_three_and_cpu_0_is_named() {
    let server = Server { settings: "memory.pages = '4k'", cpus: "[0]", drives: 1, ..Server::new() };
    let report = server.examine(true);
    let names: Vec<_> = findings(&report).iter().map(|check| check.name).collect();
    assert_eq!(names, ["numa", "hugepages", "worker_on_cpu_0", "split_requests"]);
    assert!(report.to_string().contains("in 3, since max_segments is 128"), "{report}");
}

#[test]
fn with_no_config_each_numa_node_is_a_shard_and_drives_far_from_every_nic_are_named() {
    let mut server = Server::new();
    server.board.drive(0, GEN4_X4);
    let report = server.examine(false);
    let found: Vec<_> = findings(&report).iter().map(|check| (check.name, check.status)).collect();
    assert_eq!(
        found,
        [("numa", Status::Warn), ("worker_on_cpu_0", Status::Skip), ("hyperthreads", Status::Skip)]
    );
    assert_eq!(report.shards.iter().map(|shard| shard.drives.len()).collect::<Vec<_>>(), [1, 4]);
}

#[test]
fn a_drive_s_model_cannot_steer_the_terminal() {
    let server = Server::new();
    server.board.write("block/nvme0n1/../model", "a\x1b[2J\nFAIL");
    assert!(server.examine(false).to_string().contains("a\u{fffd}[2J\u{fffd}FAIL"));
}

#[test]
fn sound_settings_on_a_shared_subnet_and_a_lossy_or_lossless_network_are_reported_without_a_warning() {
    let mut server = Server { settings: "rdma.traffic_class = 104", ..Server::new() };
    share_a_subnet(&mut server, [0, 1, 2], [2, 0, 0]);
    set_ecn(&server, Priorities(0b1000));
    (0..4).for_each(|drive| server.board.set_poll_queues(drive, 8));
    server.cpus = "[4, 6]";
    let lossless: fn(&str) -> _ = |_| Ok(Priorities(0b1000));
    for (pfc, shown) in [(lossless, "on for priority 3"), (|_| Ok(Priorities(0)), "off")] {
        server.probes.pfc = pfc;
        let report = server.examine(true);
        let line = format!("NIC lo has PFC {shown}, and ECN on for priority 3");
        assert!(findings(&report).is_empty() && report.to_string().contains(&line), "{report}");
    }
}

#[test]
fn what_cannot_be_read_is_skipped_and_never_called_ok() {
    let mut server = Server::new();
    server.probes.geometry = |name| (name != "nvme3n1").then(Geometry::default);
    server.probes.pfc = |_| Err(std::io::ErrorKind::Unsupported.into());
    share_a_subnet(&mut server, [1; 3], [2; 3]);
    server.board.remove("sysctl/net/ipv4/conf/all/arp_ignore");
    server.board.remove(&format!("bus/pci/devices/{}/iommu_group/type", server.nic));
    let report = server.examine(true);
    let found: Vec<_> = findings(&report).iter().map(|check| (check.name, check.status)).collect();
    let skipped = ["iommu_translation", "sector_format", "write_unit", "nic_arp", "nic_flow_control"];
    assert_eq!(found, skipped.map(|name| (name, Status::Skip)));
}
