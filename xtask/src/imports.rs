//! `cargo xtask imports`: checks that the top-level modules of each crate import each other one way only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use heaptrace_tests::workspace;

use crate::cargo::product_crates;

/// The modules that each one uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

pub fn run() -> Result<()> {
    let mut cycles = Vec::new();
    let agent = ("heaptrace-agent".into(), workspace().join("heaptrace-agent"));
    for (name, directory) in product_crates()?.into_iter().chain([agent]) {
        let graph = graph(&directory.join("src"))?;
        cycles.extend(find_cycle(&graph).map(|cycle| format!("{name}: {}", cycle.join(" -> "))));
    }
    ensure!(cycles.is_empty(), "these modules import each other:\n{}", cycles.join("\n"));
    Ok(())
}

fn graph(sources: &Path) -> Result<Graph> {
    let mut graph = Graph::new();
    for entry in fs::read_dir(sources)? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        if name != "lib" && name != "main" {
            let used = graph.entry(name.clone()).or_default();
            read(&path, 1, used)?;
            used.remove(&name);
        }
    }
    Ok(graph)
}

/// `depth` is that of the module at `path`, below the crate's root.
fn read(path: &Path, depth: usize, used: &mut BTreeSet<String>) -> Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            let path = entry?.path();
            read(&path, depth + usize::from(!path.ends_with("mod.rs")), used)?;
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        used.extend(first_names(&fs::read_to_string(path)?, depth));
    }
    Ok(())
}

/// The first name of each path that starts at the crate's root, outside comments.
fn first_names(source: &str, depth: usize) -> Vec<String> {
    let code: Vec<&str> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n").replace(&"super::".repeat(depth), "crate::");
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let (mut nesting, mut is_first) = (0, true);
        for token in rest.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
            let name = token.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
            if !name.is_empty() && std::mem::take(&mut is_first) {
                names.push(name.to_owned());
            }
            nesting += i32::from(token.ends_with('{')) - i32::from(token.ends_with('}'));
            is_first |= nesting == 1 && token.ends_with(',');
            if nesting == 0 || !rest.starts_with('{') {
                break;
            }
        }
    }
    names
}

fn find_cycle(graph: &Graph) -> Option<Vec<&str>> {
    // A module that uses none of those that are left is in no cycle.
    let mut left: BTreeSet<&str> = graph.keys().map(String::as_str).collect();
    let next = |module: &str, left: &BTreeSet<_>| {
        graph[module].iter().map(String::as_str).find(|it| left.contains(it))
    };
    while let Some(leaf) = left.iter().copied().find(|module| next(module, &left).is_none()) {
        left.remove(leaf);
    }
    let mut path = vec![*left.first()?];
    loop {
        let module = next(path.last()?, &left)?;
        let start = path.iter().position(|seen| *seen == module);
        path.push(module);
        if let Some(start) = start {
            return Some(path.split_off(start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_path_is_read() {
        let source = "use crate::{a::{x, y}, b,\n    c::z};\n// crate::no\nfn f() { crate::d::g(super::super::e::H, super::own) }";
        assert_eq!(first_names(source, 2), ["a", "b", "c", "d", "e"]);
    }

    #[test]
    fn a_cycle_is_named_without_what_leads_to_it() {
        let graph = |edges: &[(&str, &str)]| -> Graph {
            edges
                .iter()
                .map(|(from, to)| (from.to_string(), to.split(' ').map(String::from).collect()))
                .collect()
        };
        assert_eq!(find_cycle(&graph(&[("a", "b c"), ("b", "c"), ("c", "outside")])), None);
        let cyclic = graph(&[("a", "b"), ("b", "c"), ("c", "d e"), ("d", ""), ("e", "b")]);
        assert_eq!(find_cycle(&cyclic), Some(vec!["b", "c", "e", "b"]));
    }
}
