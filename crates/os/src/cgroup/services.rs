//! The units, containers and cgroups of this host. They are found through their processes, so no mount has to show them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Group, Groups, containers, path_for};
use crate::procfs::{self, Proc};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    Systemd,
    Container,
    /// The group around the containers of a pod.
    Pod,
    None,
}

/// A cgroup, under the name that people know it by.
#[derive(Clone, Debug)]
pub struct Service {
    pub manager: Manager,
    /// A container of a pod is `POD/CONTAINER`. With no manager it is the path.
    pub name: String,
    /// Of a container.
    pub id: Option<String>,
    /// As `/proc/PID/cgroup` writes it.
    pub path: PathBuf,
    /// Also those of the groups below it.
    pub pids: Vec<u32>,
}

impl Service {
    /// Every cgroup that has a process in it or below it, outermost first.
    pub fn all() -> Vec<Self> {
        let mut members = BTreeMap::<PathBuf, Vec<u32>>::new();
        for pid in procfs::pids().into_iter().filter(runs) {
            let membership = Proc::of(pid).text("cgroup");
            // In version 1 a unit need not have a memory cgroup.
            let paths = ["memory", "", "name=systemd"].map(|name| path_for(&membership, name));
            for path in paths.into_iter().flatten().flat_map(lineage) {
                let pids = members.entry(path.into()).or_default();
                pids.extend((pids.last() != Some(&pid)).then_some(pid));
            }
        }
        let mut all = Vec::from_iter(members.into_iter().map(|(path, pids)| Self::at(path, pids)));
        let pod_of = |it: &Self| {
            let pod = it.name.split_once('/').filter(|_| it.manager == Manager::Container)?.0;
            Some((it.path.parent()?.to_owned(), pod.to_owned()))
        };
        let pods = BTreeMap::from_iter(all.iter().filter_map(pod_of));
        for (service, name) in all.iter_mut().filter_map(|it| pods.get(&it.path).map(|name| (it, name))) {
            (service.manager, service.name) = (Manager::Pod, name.clone());
        }
        all
    }

    pub fn at(path: PathBuf, pids: Vec<u32>) -> Self {
        let last = path.file_name().unwrap_or_default().to_string_lossy().replace(r"\x2d", "-");
        let id = containers::id_in(&last).map(String::from);
        let (manager, name) = if let Some(id) = &id {
            let containers::Names { container, pod } = containers::names(id);
            let own = container.unwrap_or(id[..12].into());
            (Manager::Container, pod.map_or(own.clone(), |pod| format!("{pod}/{own}")))
        } else if let Some(name) = last.strip_prefix("lxc.payload.") {
            (Manager::Container, name.into())
        } else if [".service", ".scope", ".slice"].iter().any(|end| last.ends_with(end)) {
            (Manager::Systemd, last)
        } else {
            (Manager::None, path.display().to_string())
        };
        Self { manager, name, id, path, pids }
    }

    /// The innermost container or unit around a process's memory cgroup, or else that cgroup. It lists only this process.
    pub fn of(pid: u32) -> Option<Self> {
        let path = memory_path(pid)?;
        let mut around = lineage(&path).map(|it| Self::at(it.into(), vec![pid]));
        let named = around.find(|it| it.manager != Manager::None && !it.name.ends_with(".slice"));
        Some(named.unwrap_or_else(|| Self::at(path.clone(), vec![pid])))
    }

    /// [`Self::of`] each process, once.
    pub fn innermost() -> Vec<Self> {
        let mut leaves = BTreeMap::<PathBuf, Vec<u32>>::new();
        for (pid, path) in
            procfs::pids().into_iter().filter(runs).filter_map(|pid| Some((pid, memory_path(pid)?)))
        {
            leaves.entry(path).or_default().push(pid);
        }
        let mut all = BTreeMap::<PathBuf, Self>::new();
        for (service, pids) in leaves.into_values().filter_map(|pids| Some((Self::of(pids[0])?, pids))) {
            let known = all.entry(service.path.clone()).or_insert(Self { pids: Vec::new(), ..service });
            known.pids.extend(pids);
            known.pids.sort_unstable();
        }
        all.into_values().collect()
    }

    /// `None` if it has no memory cgroup of its own, or no mount shows that.
    pub fn group(&self) -> Option<Group> {
        let through = |pid: &u32| {
            let depth = memory_path(*pid)?.strip_prefix(&self.path).ok()?.components().count();
            Groups::around(*pid).all.into_iter().nth(depth)
        };
        let found = if self.pids.is_empty() {
            Group::open(&self.path)
        } else {
            self.pids.iter().take(4).find_map(through)
        };
        found.filter(|group| !group.is_root())
    }
}

fn runs(pid: &u32) -> bool {
    let is_program = Proc::of(*pid).status().is_ok_and(|it| !it.kernel_thread);
    *pid != std::process::id() && is_program && Proc::live(*pid).is_some()
}

fn memory_path(pid: u32) -> Option<PathBuf> {
    let membership = Proc::of(pid).text("cgroup");
    path_for(&membership, "memory").or(path_for(&membership, "")).map(Into::into)
}

/// A path and those around it. One that leaves the reader's cgroup namespace does not lie below that namespace's root.
fn lineage(path: &Path) -> impl Iterator<Item = &Path> {
    let mut is_over = false;
    path.ancestors().take_while(move |it| !std::mem::replace(&mut is_over, it.ends_with("..")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sibling_of_the_namespace_is_not_below_its_root() {
        let around = |path| Vec::from_iter(lineage(Path::new(path)).filter_map(Path::to_str));
        assert_eq!(around("/a/b"), ["/a/b", "/a", "/"]);
        assert_eq!(around("/../../a"), ["/../../a", "/../.."]);
    }
}
