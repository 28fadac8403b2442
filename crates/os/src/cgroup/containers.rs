//! The names of containers, from the files that their engines keep. No engine is asked anything.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::files::root::{locate, open_regular};
use crate::procfs::{Proc, fd_path};

const CONTAINERD: &str = "/run/containerd/io.containerd.runtime.v2.task";
const K3S: &str = "/run/k3s/containerd/io.containerd.runtime.v2.task";
const PODMAN: &str = "containers/storage/overlay-containers";
const LARGEST_FILE: u64 = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    /// A pod's sandbox has none.
    pub container: Option<String>,
    pub pod: Option<String>,
}

/// The id in the name of a container's cgroup, such as `docker-ID.scope`.
pub fn id_in(group: &str) -> Option<&str> {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|it| it.is_ascii_hexdigit());
    group.split(['-', '.', ':']).find(is_id).filter(|_| !group.contains("conmon"))
}

/// From a container in the host's pid namespace, the engines' files are under the root of pid 1.
pub fn names(id: &str) -> Names {
    let roots = [PathBuf::from("/"), Proc::of(1).root()];
    roots.iter().find_map(|root| under(&locate(None, root)?, id)).unwrap_or_default()
}

fn under(root: &File, id: &str) -> Option<Names> {
    let read = |path: &Path| {
        let file = open_regular(&locate(Some(root), path)?)?;
        serde_json::from_reader::<_, Value>(BufReader::new(file.take(LARGEST_FILE))).ok()
    };
    let first = |map: &Value, keys: &[&str]| keys.iter().find_map(|key| Some(map[key].as_str()?.to_owned()));
    let labelled = |map: &Value| {
        let container = ["io.kubernetes.cri.container-name", "io.kubernetes.container.name", "nerdctl/name"];
        let pod = first(map, &["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"]);
        Some(Names { container: first(map, &container), pod }).filter(|it| *it != Names::default())
    };
    let named = |name: &Value| {
        Some(Names { container: Some(name.as_str()?.trim_start_matches('/').into()), pod: None })
    };
    if let Some(docker) = read(format!("/var/lib/docker/containers/{id}/config.v2.json").as_ref()) {
        return labelled(&docker["Config"]["Labels"]).or_else(|| named(&docker["Name"]));
    }
    let namespaces = |top: &'static str| {
        let entries = locate(Some(root), top.as_ref()).and_then(|it| fs::read_dir(fd_path(&it)).ok());
        entries.into_iter().flatten().flatten().map(move |it| Path::new(top).join(it.file_name()).join(id))
    };
    let mut bundles =
        namespaces(CONTAINERD).chain(namespaces(K3S)).chain([format!("/run/{PODMAN}/{id}/userdata").into()]);
    bundles.find_map(|bundle| labelled(&read(&bundle.join("config.json"))?["annotations"])).or_else(|| {
        let stores = [Some("/var/lib".into()), std::env::home_dir().map(|home| home.join(".local/share"))];
        stores.iter().flatten().find_map(|store: &PathBuf| {
            let all = read(&store.join(PODMAN).join("containers.json"))?;
            named(&all.as_array()?.iter().find(|it| it["id"] == id)?["names"][0])
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engines_files_give_the_names() {
        let kubernetes = r#"{"annotations": {"io.kubernetes.cri.container-name": "api", "io.kubernetes.cri.sandbox-name": "shop-7"}}"#;
        let crio =
            r#"{"annotations": {"io.kubernetes.container.name": "api", "io.kubernetes.pod.name": "shop-7"}}"#;
        for (path, text, pod) in [
            ("/var/lib/docker/containers/1f/config.v2.json".into(), r#"{"Name": "/api"}"#, None),
            (format!("{CONTAINERD}/k8s.io/1f/config.json"), kubernetes, Some("shop-7")),
            (format!("/run/{PODMAN}/1f/userdata/config.json"), crio, Some("shop-7")),
            (
                format!("/var/lib/{PODMAN}/containers.json"),
                r#"[{"id": "3a"}, {"id": "1f", "names": ["api"]}]"#,
                None,
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            let file = root.path().join(&path[1..]);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
            let root = File::open(root.path()).unwrap();
            assert_eq!(
                under(&root, "1f"),
                Some(Names { container: Some("api".into()), pod: pod.map(Into::into) })
            );
            assert_eq!(under(&root, "2e"), None);
        }
    }

    #[test]
    fn an_id_is_found_in_each_form_of_a_groups_name() {
        let id = "1f".repeat(32);
        for form in ["ID", "docker-ID.scope", "cri-containerd-ID.scope", "a.slice:cri-containerd:ID"] {
            assert_eq!(id_in(&form.replace("ID", &id)), Some(&*id));
        }
        assert_eq!([id_in(&format!("libpod-conmon-{id}.scope")), id_in("nginx.service")], [None; 2]);
    }
}
