//! Loads the embedded BPF programs, and gives access to their maps.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{Array, CgroupArray, HashMap, Map, PerCpuArray};
use aya::programs::perf_event::{
    PerfEventConfig, PerfEventLink, PerfEventScope, SamplePolicy, SoftwareEvent,
};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::{PerfEvent, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use aya_obj::generated::{bpf_cmd, bpf_insn, bpf_prog_type};
use heaptrace_common::MOST_REPEATS;
use heaptrace_common::guard::{NearProbes, PageStart, STOPPED_RING_BYTES};
use heaptrace_common::python::Interpreter;
use heaptrace_common::rule::{Bucket, RULE_BUCKETS, Rule, rule_key};
use heaptrace_common::runtime::Recipe;
use heaptrace_common::state::{Config, Control, Counters, Process};
use heaptrace_os::procfs::{self, Proc};

use super::features;
use super::host::Unavailable;
use super::ring::Ring;
use super::sys::{SharedSlice, bpf_create};

/// `BPF_TRACE_UPROBE_MULTI`.
pub const UPROBE_MULTI: u32 = 48;
/// In the order in which they are attached.
const PROCESS_EVENTS: [&str; 3] = ["process_exit", "process_exec", "process_fork"];
/// At the default sampling rate these stand for over a hundred gigabytes.
const RECORDED_BLOCKS: u32 = 1 << 18;

/// What the verifier says on aarch64 before Linux 6.0. A compiler that cannot do that has no private
/// stacks either, which are all that the tail call is there to prevent.
const NO_TAIL_CALLS_WITH_FUNCTIONS: &str =
    "tail_calls are not allowed in non-JITed programs with bpf-to-bpf calls";

/// The names of the programs for such an event. Each stands in for the others while those are preempted.
fn copies(event: &str) -> impl Iterator<Item = String> {
    (0..3).map(move |copy| format!("{event}_{copy}"))
}

fn is_tail_call(instruction: &bpf_insn) -> bool {
    const CALL: u8 = 0x85;
    const TAIL_CALL: i32 = 12;
    (instruction.code, instruction.src_reg(), instruction.imm) == (CALL, 0, TAIL_CALL)
}

fn without_tail_calls(code: &[bpf_insn]) -> Vec<bpf_insn> {
    const MOVE_TO_R0: u8 = 0xb7;
    code.iter()
        .map(|old| if is_tail_call(old) { bpf_insn { code: MOVE_TO_R0, ..*old } } else { *old })
        .collect()
}

fn empty_program_array() -> std::io::Result<OwnedFd> {
    // SAFETY: the command is given no addresses.
    unsafe {
        bpf_create(bpf_cmd::BPF_MAP_CREATE, |attributes| {
            let map = &mut attributes.__bindgen_anon_1;
            map.map_type = aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY as u32;
            (map.key_size, map.value_size, map.max_entries) = (4, 4, 1);
        })
    }
}

/// Links `program` to these offsets of a file, each with its cookie. A `pid` of zero stands for every process.
pub fn link_uprobes(
    program: &OwnedFd,
    path: &CStr,
    places: &[(u64, u64)],
    flags: u32,
    pid: u32,
) -> std::io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = places.iter().copied().unzip();
    // SAFETY: the kernel reads the path and the two arrays, which outlive the call.
    unsafe {
        bpf_create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            let link = &mut attributes.link_create;
            link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            link.attach_type = UPROBE_MULTI;
            let uprobes = &mut link.__bindgen_anon_3.uprobe_multi;
            uprobes.path = path.as_ptr() as u64;
            uprobes.offsets = offsets.as_ptr() as u64;
            uprobes.cookies = cookies.as_ptr() as u64;
            uprobes.cnt = places.len() as u32;
            uprobes.flags = flags;
            uprobes.pid = pid;
        })
    }
}

fn object() -> &'static [u8] {
    cfg_select! {
        target_arch = "aarch64" => aya::include_bytes_aligned!("../../../probes/aarch64.o"),
        _ => aya::include_bytes_aligned!("../../../probes/x86_64.o"),
    }
}

/// Tells aya that a type is plain bytes.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Plain<T>(T);

// SAFETY: `bytemuck::Pod` promises all that aya's trait asks for.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// The words of [`Control`], which any thread may use.
pub struct Switches(SharedSlice<Control<AtomicU64>>);

impl std::ops::Deref for Switches {
    type Target = Control<AtomicU64>;

    fn deref(&self) -> &Self::Target {
        &self.0[0]
    }
}

/// The probes go on the markers of gates, and not into allocators.
#[derive(Clone, Copy)]
pub struct Markers {
    /// The mean distance between samples, or zero if they do not go by bytes.
    pub sample_bytes: u64,
}

pub struct Programs {
    ebpf: Ebpf,
    rules: SharedSlice<Bucket>,
    victim: u64,
    tracepoints: Vec<RawTracePointLink>,
    faults: Vec<PerfEventLink>,
    log: Option<EbpfLogger<DebugLog>>,
    pub switches: Arc<Switches>,
}

impl Programs {
    /// Makes the maps and starts to follow the lives of processes. Nothing is recorded yet.
    pub fn load(mut config: Config, markers: Option<Markers>, ring_bytes: u32) -> Result<(Self, Ring)> {
        let offsets = super::btf::offsets().map_err(refused)?;
        config.page_room = u64::from(ring_bytes) / 2;
        config.loops_over_map = u32::from(!features::has_bpf_loop());
        config.on_markers = u32::from(markers.is_some());
        config.sample_bytes = markers.map_or(0, |it| it.sample_bytes);
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", bytemuck::bytes_of(&config), true)
            .override_global("OFFSETS", bytemuck::bytes_of(&offsets), true)
            .map_max_entries("TURNS", if config.loops_over_map != 0 { MOST_REPEATS } else { 1 })
            .map_max_entries("EVENTS", ring_bytes)
            .map_max_entries("RECORDED", if config.selective != 0 { RECORDED_BLOCKS } else { 1 })
            .load(object())
            .map_err(refused)?;
        let log =
            (config.debug != 0).then(|| EbpfLogger::init_with_logger(&mut ebpf, DebugLog).ok()).flatten();
        let ring = Ring::new(map_fd(&ebpf, "EVENTS")?, ring_bytes as usize)?;
        let rules =
            SharedSlice::writable(map_fd(&ebpf, "RULES")?, RULE_BUCKETS as usize * size_of::<Bucket>())?;
        let switches =
            Arc::new(Switches(SharedSlice::writable(map_fd(&ebpf, "CONTROL")?, size_of::<Control>())?));
        let (victim, tracepoints, faults) = Default::default();
        let mut programs = Self { ebpf, rules, victim, tracepoints, faults, log, switches };
        for event in PROCESS_EVENTS {
            copies(event).try_for_each(|name| programs.watch(&name, &format!("sched_{event}")))?;
        }
        Ok((programs, ring))
    }

    pub fn watch_system_calls(&mut self) -> Result<()> {
        self.watch("system_call_exit", "sys_exit")?;
        self.watch("system_call_entry", "sys_enter")
    }

    /// These two events come once a fault is served, and not at all for one that ends in a signal.
    pub fn watch_faults(&mut self) -> Result<()> {
        let program: &mut PerfEvent =
            self.ebpf.program_mut("page_fault").context("a program is missing")?.try_into()?;
        program.load().map_err(refused)?;
        for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
            for event in [SoftwareEvent::PageFaultsMin, SoftwareEvent::PageFaultsMaj] {
                let (event, scope) =
                    (PerfEventConfig::Software(event), PerfEventScope::AllProcessesOneCpu { cpu });
                let link = program.attach(event, scope, SamplePolicy::Period(1), false).map_err(refused)?;
                self.faults.push(program.take_link(link)?);
            }
        }
        Ok(())
    }

    fn watch(&mut self, name: &str, tracepoint: &str) -> Result<()> {
        self.link(name, tracepoint).map(|link| self.tracepoints.push(link))
    }

    fn link(&mut self, name: &str, tracepoint: &str) -> Result<RawTracePointLink> {
        let program: &mut RawTracePoint =
            self.ebpf.program_mut(name).context("a program is missing")?.try_into()?;
        let link = program.load().and_then(|()| program.attach(tracepoint)).map_err(refused)?;
        Ok(program.take_link(link)?)
    }

    /// The ring names each thread that is stopped for replacing probed code.
    pub fn watch_code_moves(&mut self) -> Result<(RawTracePointLink, Ring)> {
        let ring = Ring::new(map_fd(&self.ebpf, "STOPPED")?, STOPPED_RING_BYTES as usize)?;
        Ok((self.link("code_replaced", "mmap_lock_start_locking")?, ring))
    }

    /// Teaches the probes to know the code of a file, and copies of it, by these pages.
    pub fn note_probed_code(&mut self, inode: u32, pages: &[(PageStart, NearProbes)]) -> Result<()> {
        /// A copy may be padded to huge pages at both ends.
        const PADDING: u64 = 4 << 20;
        HashMap::<_, u32, u8>::try_from(self.map_mut("PROBED_FILES")?)?.insert(inode, 0, 0)?;
        let mut known = HashMap::try_from(self.map_mut("PROBED_PAGES")?)?;
        pages.iter().try_for_each(|(start, near)| known.insert(Plain(*start), Plain(*near), 0))?;
        let longest = pages.iter().map(|(_, near)| near.code_end + PADDING).max().unwrap_or(0);
        self.switches.longest_code.fetch_max(longest, Relaxed);
        Ok(())
    }

    /// The probes walk the Python frames of this process from now on, and those of its later children.
    pub fn note_interpreter(&mut self, pid: u32, interpreter: Interpreter) -> Result<()> {
        self.switches.any_interpreter.store(1, Relaxed);
        Ok(HashMap::try_from(self.map_mut("INTERPRETERS")?)?.insert(pid, Plain(interpreter), 0)?)
    }

    /// Detaches from every tracepoint and event.
    pub fn unwatch(&mut self) {
        self.tracepoints.clear();
        self.faults.clear();
    }

    /// Loads the program behind the allocator probes. A link needs an attach type at load time,
    /// which aya cannot give, so this links the program to aya's maps and loads it itself.
    pub fn load_uprobe(&self, attach_type: u32) -> Result<OwnedFd> {
        let mut object = aya_obj::Object::parse(object())?;
        let features = aya::features().btf().ok_or_else(|| refused(anyhow!("it cannot load BTF")))?;
        let btf = object.fixup_and_sanitize_btf(features)?.context("the probes have no BTF")?.to_bytes();
        let maps = std::mem::take(&mut object.maps);
        // Programs of different attach types cannot share a program array.
        let no_programs = empty_program_array().map_err(refused)?;
        let fd = |name| match name {
            "NO_PROGRAMS" => Some(no_programs.as_raw_fd()),
            _ => Some(map_fd(&self.ebpf, name).ok()?.as_raw_fd()),
        };
        let linked = maps.iter().filter_map(|(name, map)| Some((name.as_str(), fd(name.as_str())?, map)));
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(linked, &sections)?;
        object.relocate_calls(&sections)?;
        let program = object.programs.get("allocator_call").context("a program is missing")?;
        let function = &object.functions[&program.function_key()];
        let functions = function.func_info.func_info_bytes();

        // SAFETY: the kernel reads `btf`, which outlives the call.
        let btf = unsafe {
            bpf_create(bpf_cmd::BPF_BTF_LOAD, |attributes| {
                attributes.__bindgen_anon_7.btf = btf.as_ptr() as u64;
                attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
            })
        };
        let btf = btf.map_err(refused)?;
        // SAFETY: the kernel reads the program's parts and fills `log`; all outlive the call.
        let load = |code: &[bpf_insn], log: &mut [u8]| unsafe {
            bpf_create(bpf_cmd::BPF_PROG_LOAD, |attributes| {
                let load = &mut attributes.__bindgen_anon_3;
                load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
                load.expected_attach_type = attach_type;
                load.prog_name = b"heaptrace\0\0\0\0\0\0\0".map(|byte| byte as _);
                load.insns = code.as_ptr() as u64;
                load.insn_cnt = code.len() as u32;
                load.license = program.license.as_ptr() as u64;
                load.prog_btf_fd = btf.as_raw_fd() as u32;
                load.func_info = functions.as_ptr() as u64;
                load.func_info_cnt = function.func_info.len() as u32;
                load.func_info_rec_size = function.func_info_rec_size as u32;
                if !log.is_empty() {
                    (load.log_level, load.log_buf, load.log_size) =
                        (1, log.as_mut_ptr() as u64, log.len() as u32);
                }
            })
        };
        let load_or_explain = |code: &[bpf_insn]| {
            load(code, &mut []).or_else(|_| {
                let mut log = vec![0; 8 << 20];
                load(code, &mut log).map_err(|error| {
                    let log =
                        String::from_utf8_lossy(log.split(|byte| *byte == 0).next().unwrap_or_default());
                    let shown = if self.log.is_some() { 60 } else { 3 };
                    let lines: Vec<&str> = log.lines().collect();
                    anyhow::Error::new(error).context(lines[lines.len().saturating_sub(shown)..].join("; "))
                })
            })
        };
        match load_or_explain(&function.instructions) {
            Err(error) if error.to_string().contains(NO_TAIL_CALLS_WITH_FUNCTIONS) => {
                load_or_explain(&without_tail_calls(&function.instructions))
            }
            loaded => loaded,
        }
        .map_err(refused)
    }

    pub fn set_cgroup(&mut self, directory: &File) -> Result<()> {
        Ok(CgroupArray::try_from(self.map_mut("CGROUP")?)?.set(0, directory.as_raw_fd(), 0)?)
    }

    /// Starts to follow a process, and gives its seed. `None` if it is followed already.
    pub fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        const ONLY_IF_NEW: u64 = 1;
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), pid);
        let process = Plain(Process { seed, space: seed, ..Process::default() });
        let mut processes = self.processes()?;
        match processes.insert(pid, process, ONLY_IF_NEW) {
            Ok(()) => Ok(Some(seed)),
            Err(_) if processes.get(&pid, 0).is_ok() => Ok(None),
            Err(error) => Err(error).context("too many processes to follow"),
        }
    }

    /// Forgets a process whose exit the probes missed.
    pub fn unfollow(&mut self, pid: u32) {
        let _ = self.processes().map(|mut processes| processes.remove(&pid));
    }

    fn processes(&mut self) -> Result<HashMap<&mut aya::maps::MapData, u32, Plain<Process>>> {
        Ok(HashMap::try_from(self.map_mut("PROCESSES")?)?)
    }

    /// Takes blocks that will never be freed out of the table of recorded ones.
    pub fn forget_blocks(&mut self, seed: u64, addresses: impl Iterator<Item = u64>) {
        if let Ok(Ok(mut recorded)) = self.map_mut("RECORDED").map(HashMap::<_, u64, u8>::try_from) {
            addresses.for_each(|address| drop(recorded.remove(&(address ^ seed))));
        }
    }

    fn map_mut(&mut self, name: &str) -> Result<&mut Map> {
        self.ebpf.map_mut(name).with_context(|| format!("the map {name} is missing"))
    }

    /// The rule that the probes have now. A walk that was queued before it was installed lacked it.
    pub fn rule(&self, space: u64, pc: u64) -> Option<Rule> {
        let (key, bucket) = rule_key(space, pc);
        self.rules[bucket as usize].find(key)
    }

    pub fn install_rule(&mut self, space: u64, pc: u64, rule: Rule) {
        let (key, bucket) = rule_key(space, pc);
        // Taking turns could evict the rules of one hot stack in a cycle.
        self.victim = heaptrace_common::mix(self.victim, key);
        self.rules[bucket as usize].install(key, rule, self.victim);
    }

    pub fn install_recipe(&mut self, index: u32, recipe: Recipe) -> Result<()> {
        Ok(Array::try_from(self.map_mut("RECIPES")?)?.set(index, Plain(recipe), 0)?)
    }

    /// The sums over all CPUs.
    pub fn counters(&self) -> Counters {
        let mut sums = Counters::default();
        let map =
            self.ebpf.map("COUNTERS").and_then(|map| PerCpuArray::<_, Plain<Counters>>::try_from(map).ok());
        for Plain(cpu) in map.and_then(|map| map.get(&0, 0).ok()).iter().flat_map(|values| values.iter()) {
            let words = bytemuck::cast_slice_mut::<_, u64>(std::slice::from_mut(&mut sums));
            let more = bytemuck::cast_slice::<_, u64>(std::slice::from_ref(cpu));
            words.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
        }
        sums
    }

    /// The samples that were dropped because a gate had no room for their blocks.
    pub fn unkept_samples(&self) -> u64 {
        self.counters().unkept_samples
    }

    /// How many events of tracepoints the kernel may have skipped, because their programs were already running on that CPU.
    pub fn skipped_runs(&self) -> u64 {
        let misses = |name: &str| {
            let fd = self.ebpf.program(name)?.fd().ok()?.as_fd().as_raw_fd();
            procfs::number_after(&Proc::own().descriptor_info(fd as u32), "recursion_misses:")
        };
        let of_processes = PROCESS_EVENTS.map(|event| copies(event).filter_map(|name| misses(&name)).min());
        let others = ["system_call_entry", "system_call_exit", "page_fault"].map(misses);
        of_processes.into_iter().chain(others).flatten().sum()
    }

    /// Prints what the probes have logged, under `HEAPTRACE_DEBUG`.
    pub fn flush_log(&mut self) {
        if let Some(log) = &mut self.log {
            log.flush();
        }
    }
}

fn map_fd<'a>(ebpf: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>> {
    match ebpf.map(name) {
        Some(
            Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::RingBuf(data)
            | Map::ProgramArray(data)
            | Map::CgroupArray(data),
        ) => Ok(data.fd().as_fd()),
        _ => bail!("the map {name} is missing"),
    }
}

/// The kernel would not take part of the tracer.
pub(super) fn refused(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    if let Some(shortage) = heaptrace_os::own::descriptors::shortage(&error)
        .or_else(|| Some(heaptrace_os::own::descriptors::check().err()?.to_string()))
    {
        return anyhow!(shortage);
    }
    let has_no_bpf = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref::<std::io::Error>().is_some_and(|cause| cause.raw_os_error() == Some(libc::ENOSYS))
    };
    if error.chain().any(has_no_bpf) {
        let problem = "this kernel has no BPF, or a sandbox hides it; use a kernel with CONFIG_BPF_SYSCALL=y, or `heaptrace arenas`";
        return Unavailable(problem.into()).into();
    }
    Unavailable(format!(
        "the kernel refused the probes ({error:#}); run heaptrace as root on the host or in a privileged \
         container, and see `heaptrace doctor`"
    ))
    .into()
}

struct DebugLog;

impl log::Log for DebugLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        heaptrace_os::own::say(&format!("probe: {}", record.args()));
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use aya_obj::{Object, ProgramSection};

    /// Without a tail call, a kernel from 6.13 on can give two threads one stack, and crash.
    #[test]
    fn every_uprobe_program_makes_a_tail_call_before_it_can_branch() {
        for bytes in [
            aya::include_bytes_aligned!("../../../probes/x86_64.o"),
            aya::include_bytes_aligned!("../../../probes/aarch64.o"),
        ] {
            let object = Object::parse(bytes).unwrap();
            let mut uprobes = 0;
            for (name, program) in &object.programs {
                // The kernel never runs one of these twice at once on a CPU.
                if matches!(program.section, ProgramSection::RawTracePoint | ProgramSection::PerfEvent) {
                    continue;
                }
                assert!(matches!(program.section, ProgramSection::UProbe { sleepable: false }), "{name}");
                let code = &object.functions[&program.function_key()].instructions;
                let first_jump =
                    code.iter().find(|instruction| matches!(instruction.code & 7, 5 | 6)).unwrap();
                assert!(super::is_tail_call(first_jump), "{name}");
                uprobes += 1;
            }
            assert_eq!(uprobes, 1);
        }
    }
}
