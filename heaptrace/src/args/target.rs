//! From what the user knows, such as a name or a container's id, to processes and a cgroup.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use heaptrace_os::cgroup::{Group, Manager, Service};
use heaptrace_os::process;
use heaptrace_os::procfs::{self, Proc};
use heaptrace_profile::diagnosis::MUCH;
use heaptrace_profile::text::printable;
use heaptrace_trace::tracer::find;

const MOST_LISTED: usize = 20;
/// Fewer digits of an id would match by chance.
const SHORTEST_ID: usize = 4;
const TO_LIST: &str = "`heaptrace why` with no target lists the services";

#[derive(Clone)]
pub enum Target {
    /// With their descendants.
    Processes(Vec<u32>),
    /// It may have no memory cgroup that heaptrace can see.
    Service(Service, Option<Group>),
}

impl Target {
    /// The processes that have these ids, or have threads with them.
    pub fn of_pids(ids: &[u32]) -> Result<Self> {
        Ok(Self::Processes(ids.iter().map(|id| Ok(find(*id)?.pid)).collect::<Result<_>>()?))
    }

    pub fn of_service(service: Service) -> Self {
        let group = service.group();
        Self::Service(service, group)
    }

    pub fn unit(name: &str) -> Result<Self> {
        let mut all = Service::all();
        all.retain(|it| is_unit(it, name.trim()));
        ensure!(!all.is_empty(), "the unit `{name}` has no process; check its name, and start it first");
        choose(name, all.into_iter().map(Self::of_service).collect())
    }

    pub fn container(name: &str) -> Result<Self> {
        let (named, others): (Vec<_>, Vec<_>) =
            Service::all().into_iter().partition(|it| is_container(it, name.trim()));
        let found = if named.is_empty() {
            others.into_iter().filter(|it| is_group(it, name.trim())).collect()
        } else {
            named
        };
        ensure!(!found.is_empty(), "no running container has the name or the id `{name}`; {TO_LIST}");
        choose(name, found.into_iter().map(Self::of_service).collect())
    }

    pub fn cgroup(path: &Path) -> Result<Self> {
        let tops =
            ["/sys/fs/cgroup/memory", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd", "/sys/fs/cgroup"];
        // A whole line of `/proc/PID/cgroup` may have been pasted.
        let pasted = path
            .to_str()
            .filter(|it| it.starts_with(|it: char| it.is_ascii_digit()))
            .and_then(|it| it.splitn(3, ':').nth(2));
        let path = pasted.map_or(path, Path::new);
        let inner =
            Path::new("/").join(tops.iter().find_map(|top| path.strip_prefix(top).ok()).unwrap_or(path));
        let inner = PathBuf::from_iter(inner.components());
        let listed = Service::all().into_iter().find(|it| it.path == inner).map(Self::of_service);
        match (listed, Group::open(path).filter(|it| !it.is_root())) {
            (Some(target @ Self::Service(_, Some(_))), _) => Ok(target),
            (_, Some(group)) => Ok(Self::Service(Service::at(inner, group.pids()), Some(group))),
            (Some(_), None) if inner.parent().is_none() => bail!("that cgroup is the whole host; {TO_LIST}"),
            (Some(target), None) => Ok(target),
            (None, None) => {
                bail!("there is no cgroup {}; give a path as /proc/PID/cgroup has it", path.display())
            }
        }
    }

    /// A unit, a container, a pod, a cgroup or a program, whichever has that name.
    pub fn named(word: &str) -> Result<Self> {
        let name = word.trim();
        ensure!(!name.is_empty(), "the target is empty; give a pid or a name, or leave it out");
        let (mut services, programs) = (Service::all(), programs(name));
        services.retain(|it| is_unit(it, name) || is_container(it, name) || is_group(it, name));
        // A program that runs in the service of its name is that service.
        let apart = programs.into_iter().filter(|pid| !services.iter().any(|it| it.pids.contains(pid)));
        let apart = Vec::from_iter(apart.map(|pid| Self::Processes(vec![pid])));
        let found = Vec::from_iter(services.into_iter().map(Self::of_service).chain(apart));
        if found.is_empty() && name.starts_with('/') {
            return Self::cgroup(name.as_ref());
        }
        ensure!(
            !found.is_empty(),
            "no running process, unit or container is named `{}`; {}",
            printable(name),
            similar_name(name)
                .map_or(TO_LIST.into(), |it| format!("the closest name is `{}`", printable(&it)))
        );
        choose(name, found)
    }

    /// In a container: that container, or the one whose processes it sees. `None` where there are several to choose from.
    pub fn of_own_container() -> Option<Self> {
        Proc::own().nested_pid_namespace()?;
        let (own, ancestors) = (Service::of(std::process::id())?, process::ancestors(std::process::id()));
        let mut found = BTreeMap::<PathBuf, u64>::new();
        for pid in
            procfs::pids().into_iter().filter(|it| *it != std::process::id() && !ancestors.contains(it))
        {
            // That is the name of what holds a pod's namespaces.
            let status = process::Status::read(pid).ok().filter(|it| it.name != "pause" && !it.dead);
            if let Some((status, service)) = status.zip(Service::of(pid)) {
                *found.entry(service.path).or_default() += status.sizes.anonymous;
            }
        }
        // A container for debugging has no more than a shell.
        found.retain(|path, bytes| *path != own.path || *bytes >= MUCH);
        let path = if found.len() > 1 { None } else { Some(found.into_keys().next().unwrap_or(own.path)) }?;
        let service = Service::all().into_iter().find(|it| it.path == path);
        Some(Self::of_service(service.unwrap_or_else(|| Service::at(path, Vec::new()))))
    }

    /// The same service, if it has processes again. A container may come back with another id.
    pub fn restarted(&self) -> Option<Self> {
        let Self::Service(old, _) = self else { return None };
        let is_same =
            |it: &Service| it.path == old.path || (old.manager != Manager::Systemd && it.name == old.name);
        Service::all().into_iter().find(is_same).map(Self::of_service)
    }

    /// All its processes, as of now.
    pub fn pids(&self) -> Vec<u32> {
        match self {
            Self::Processes(roots) => [&roots[..], &process::descendants(roots)].concat(),
            Self::Service(_, Some(group)) => group.pids(),
            Self::Service(service, None) => service.pids.clone(),
        }
    }

    /// The cgroup whose charge is the target's, with its path. Processes that were named have one if it is mostly theirs.
    pub fn charged_group(&self) -> Option<(Group, String)> {
        let (service, group) = match self {
            Self::Service(service, group) => (service.clone(), group.clone()?),
            Self::Processes(roots) => {
                let service = Service::of(roots[0])?;
                let (group, own, family) =
                    (service.group()?, process::ancestors(std::process::id()), self.pids());
                let members = group.pids();
                // Where one shell has started both heaptrace and the target, the cgroup has all that its user does.
                let is_session =
                    process::ancestors(roots[0]).iter().any(|it| own.contains(it) && members.contains(it));
                let size = |pids: &[u32]| {
                    pids.iter()
                        .filter_map(|it| process::Status::read(*it).ok())
                        .map(|it| it.sizes.anonymous)
                        .sum::<u64>()
                };
                let is_managed = service.manager == Manager::Container || service.name.ends_with(".service");
                (!is_session && (is_managed || size(&family) >= size(&members) / 2))
                    .then_some((service, group))?
            }
        };
        Some((group, service.path.display().to_string()))
    }

    /// `None` for processes.
    pub fn name(&self) -> Option<String> {
        let Self::Service(service, _) = self else { return None };
        Some(match service.manager {
            Manager::Systemd => service.name.clone(),
            Manager::Container => format!("container {}", service.name),
            Manager::Pod => format!("pod {}", service.name),
            Manager::None if service.path.parent().is_none() => "this container".into(),
            Manager::None => format!("cgroup {}", service.name),
        })
    }

    /// What chooses it on a command line.
    pub fn arguments(&self) -> String {
        match self {
            Self::Processes(roots) => format!("-p {}", roots[0]),
            Self::Service(service, _) => match service.manager {
                // The units of users need not have names of their own.
                Manager::Systemd if !service.path.starts_with("/user.slice") => {
                    format!("--unit {}", quoted(&service.name))
                }
                Manager::Container | Manager::Pod => format!("--container {}", quoted(&service.name)),
                _ => format!("--cgroup {}", quoted(&service.path.to_string_lossy())),
            },
        }
    }
}

fn quoted(word: &str) -> String {
    shlex::try_quote(&printable(word)).map(Into::into).unwrap_or_default()
}

fn is_unit(service: &Service, name: &str) -> bool {
    let name = name.replace(r"\x2d", "-");
    let has_template =
        service.name.split_once('@').is_some_and(|(template, _)| template.eq_ignore_ascii_case(&name));
    let has_name =
        ["", ".service", ".scope"].iter().any(|end| service.name.eq_ignore_ascii_case(&(name.clone() + end)));
    service.manager == Manager::Systemd && (has_name || has_template)
}

/// It takes the forms in which `docker` and `kubectl` print names and ids.
fn is_container(service: &Service, name: &str) -> bool {
    let name = name.rsplit("://").next().unwrap_or(name).trim_start_matches('/');
    let name = name.strip_prefix("pod/").unwrap_or(name).to_ascii_lowercase();
    let has_id = name.len() >= SHORTEST_ID && service.id.as_ref().is_some_and(|id| id.starts_with(&name));
    let own = service.name.to_ascii_lowercase();
    matches!(service.manager, Manager::Container | Manager::Pod)
        && (has_id || own == name || own.ends_with(&format!("/{name}")))
}

/// A runtime that no engine has started gives the cgroup the container's name.
fn is_group(service: &Service, name: &str) -> bool {
    let names = [name.into(), format!("runc-{name}.scope"), format!("crun-{name}.scope")];
    names.iter().any(|it: &String| service.path.file_name() == Some(it.as_ref()))
}

/// Empty if it cannot be read.
fn program_file(pid: u32) -> PathBuf {
    Proc::of(pid).executable().read_link().unwrap_or_default()
}

/// The processes with this name that descend from no other such.
fn programs(name: &str) -> Vec<u32> {
    let has_name = |pid: &u32| {
        let (proc, file) = (Proc::of(*pid), program_file(*pid));
        // The kernel keeps 15 bytes.
        let is_short =
            proc.name().is_some_and(|it| it.eq_ignore_ascii_case(&name.as_bytes()[..name.len().min(15)]));
        (is_short || file.file_name() == Some(name.as_ref()) || file == Path::new(name)) && find(*pid).is_ok()
    };
    let all = Vec::from_iter(procfs::pids().into_iter().filter(has_name));
    all.iter()
        .copied()
        .filter(|pid| !process::ancestors(*pid).iter().any(|it| all.binary_search(it).is_ok()))
        .collect()
}

/// That of a service or a process, if a slip of the fingers could have turned it into `name`.
fn similar_name(name: &str) -> Option<String> {
    let services = Service::all().into_iter().map(|it| it.name.trim_end_matches(".service").to_owned());
    // The kernel cuts a long name short, and the file has all of it.
    let file = |pid| Some(program_file(pid).file_name()?.to_str()?.to_owned());
    let names = |pid| Some([file(pid), Some(find(pid).ok()?.name)]);
    let programs = procfs::pids().into_iter().filter_map(names).flatten().flatten();
    let distance = |it: &str| {
        strsim::osa_distance(&it.to_lowercase(), &name.trim_end_matches(".service").to_lowercase())
    };
    services
        .chain(programs)
        .filter(|it| distance(it) <= (name.len() / 4).min(2))
        .min_by_key(|it| distance(it))
}

fn choose(name: &str, mut found: Vec<Target>) -> Result<Target> {
    // In version 1 one service can have a path in each hierarchy. That with the memory's figures stays.
    found.sort_by_key(|it| !matches!(it, Target::Service(_, Some(_))));
    found.dedup_by(|other, kept| matches!((other, kept), (Target::Service(a, None), Target::Service(b, _)) if a.pids == b.pids));
    if found.len() == 1 {
        return Ok(found.remove(0));
    }
    for target in found.iter().take(MOST_LISTED) {
        let is_unique = found.iter().filter(|it| it.arguments() == target.arguments()).count() == 1;
        let (arguments, what) = match target {
            Target::Processes(pids) => {
                let around = Service::of(pids[0]).filter(|it| it.manager != Manager::None);
                let place = around.map(|it| format!(", in {}", it.name)).unwrap_or_default();
                (target.arguments(), Proc::of(pids[0]).command_line().unwrap_or_default() + &place)
            }
            Target::Service(..) if is_unique => (target.arguments(), target.name().unwrap_or_default()),
            Target::Service(service, _) => (
                format!("--cgroup {}", quoted(&service.path.to_string_lossy())),
                target.name().unwrap_or_default(),
            ),
        };
        crate::say(&format!("  {arguments:<30}  {what}"));
    }
    let listed = if found.len() > MOST_LISTED {
        format!(", of which {MOST_LISTED} are listed")
    } else {
        String::new()
    };
    bail!("`{name}` can mean {} things{listed}; choose one with the arguments above", found.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(manager: Manager, name: &str) -> Service {
        Service {
            manager,
            name: name.into(),
            id: Some("1f2e".repeat(16)),
            path: "/a".into(),
            pids: Vec::new(),
        }
    }

    #[test]
    fn names_are_taken_as_other_tools_print_them() {
        let (unit, container) =
            (service(Manager::Systemd, "my-app.service"), service(Manager::Container, "shop-7/api"));
        assert!(
            ["my-app", "My-App.service", r"my\x2dapp"]
                .iter()
                .all(|it| is_unit(&unit, it) && !is_container(&unit, it))
        );
        assert!(
            ["api", "shop-7/api", "1F2E1f", "containerd://1f2e1f2e"]
                .iter()
                .all(|it| is_container(&container, it))
        );
        assert!(
            !["app", "1f2", "2e1f", "shop-7", "pi"]
                .iter()
                .any(|it| is_unit(&unit, it) || is_container(&container, it))
        );
        assert!(is_container(&service(Manager::Pod, "shop-7"), "pod/shop-7"));
    }

    #[test]
    fn a_name_stays_one_word_of_a_command() {
        let arguments = Target::Service(service(Manager::Container, "a; b $(c)"), None).arguments();
        assert_eq!(shlex::split(&arguments).unwrap(), ["--container", "a; b $(c)"]);
    }
}
