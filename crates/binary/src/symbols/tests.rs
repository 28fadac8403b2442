//! Real compiler output, split and damaged as packagers and accidents do. The program prints its own
//! return addresses and the lines of its calls.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use object::{Object, ObjectSection};

use super::*;

const SOURCE: &str = r#"
#include <stdio.h>
#include <stdlib.h>
extern char __executable_start;
struct shared_by_dwz { long a, b, c, d, e, f, g, h, i, j, k; } shared_by_dwz;
__attribute__((noipa, noreturn)) void show(int inner, int outer) {
    printf("%ld %d %d", (char *)__builtin_return_address(0) - &__executable_start, inner, outer);
    exit(0);
}
static inline __attribute__((always_inline)) void inner(int outer) { show(__LINE__, outer); }
__attribute__((noipa)) static void hidden(void) { inner(__LINE__); }
int main(void) { hidden(); }
"#;

struct Built {
    dir: tempfile::TempDir,
    offset: u64,
    lines: [u32; 2],
}

type Seen = (Vec<(Option<String>, Option<u32>)>, Vec<heaptrace_profile::Note>);

impl Built {
    fn new(flags: &str) -> Self {
        let built = Self { dir: tempfile::tempdir().unwrap(), offset: 0, lines: [0; 2] };
        fs::write(built.path("app.c"), SOURCE).unwrap();
        let said = built
            .sh(&format!("cc -g -O2 -fno-toplevel-reorder -fPIE -pie -rdynamic {flags} app.c -o app; ./app"));
        let numbers: Vec<u32> = said.split(' ').map(|number| number.parse().unwrap()).collect();
        Self { offset: numbers[0].into(), lines: [numbers[1], numbers[2]], dir: built.dir }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.dir).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script} (needs gcc, binutils, dwz and xz): {said}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn split(&self) {
        self.sh("objcopy --only-keep-debug app app.dbg; strip app; objcopy --add-gnu-debuglink=app.dbg app");
    }

    fn module(&self) -> Arc<Module> {
        Arc::new(Module::new(File::open(self.path("app")).unwrap(), self.path("app"), None).unwrap())
    }

    /// The program as `/app` of a container whose root is the build folder.
    fn contained(&self) -> Arc<Module> {
        let root = Some(Arc::new(File::open(&self.dir).unwrap()));
        Arc::new(Module::new(File::open(self.path("app")).unwrap(), "/app".into(), root).unwrap())
    }

    fn build_id_path(&self) -> String {
        let id = self.module().build_id.clone().unwrap();
        self.sh(&format!("mkdir -p usr/lib/debug/.build-id/{}", &id[..2]));
        format!("usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..])
    }

    fn at(&self, module: &Arc<Module>, base: u64) -> Location {
        Location {
            address: base + self.offset,
            code: Code::File { module: module.clone(), offset: self.offset },
        }
    }

    fn see(&self, module: &Arc<Module>) -> Seen {
        let mut symbolizer = Symbolizer::default();
        let frames = symbolizer.resolve(&[self.at(module, 0)]).remove(0);
        (frames.iter().map(|frame| (frame.function.clone(), frame.line)).collect(), symbolizer.warnings())
    }

    fn everything(&self) -> Seen {
        let frames =
            ["inner", "hidden"].iter().zip(self.lines).map(|(&name, line)| (Some(name.into()), Some(line)));
        (frames.collect(), Vec::new())
    }
}

#[track_caller]
fn assert_warns((frames, warnings): Seen, function: Option<&str>, about: &str) {
    assert_eq!(frames, [(function.map(String::from), None)]);
    assert!(warnings.len() == 1 && format!("{warnings:?}").contains(about), "{warnings:?}");
}

#[test]
fn a_call_that_ends_its_function_has_its_line_and_inlined_frames() {
    let built = Built::new("");
    let module = built.module();
    fs::remove_file(built.path("app")).unwrap();
    assert_eq!(built.see(&module), built.everything());

    let places = [built.at(&module, 0x1000), built.at(&module, 0x9000)];
    let stacks = std::thread::spawn({
        let (mut symbolizer, places) = (Symbolizer::default(), places.clone());
        move || symbolizer.resolve(&places)
    });
    for (frames, place) in stacks.join().unwrap().iter().zip(&places) {
        assert_eq!(frames.iter().map(|frame| frame.inlined).collect::<Vec<_>>(), [true, false]);
        for frame in frames {
            assert_eq!((frame.address, frame.offset), (place.address, Some(built.offset)));
            assert_eq!(frame.file.as_deref().map(Path::new), Some(&*built.path("app.c")));
            assert_eq!(frame.build_id, module.build_id);
        }
    }
}

#[test]
fn a_stripped_function_does_not_take_its_neighbours_name() {
    let built = Built::new("");
    built.sh("strip -g app");
    assert_eq!(built.see(&built.module()), (vec![(Some("hidden".into()), None)], Vec::new()));
    built.sh("strip app");
    let stripped = heaptrace_profile::Note::Stripped([built.module().path.clone()].into());
    assert_eq!(built.see(&built.module()), (vec![(None, None)], vec![stripped]));
}

#[test]
fn a_packed_symbol_table_names_a_stripped_function() {
    let built = Built::new("");
    built.sh("objcopy --only-keep-debug app mini; strip -g mini; xz mini; strip app");
    built.sh("objcopy --add-section .gnu_debugdata=mini.xz app");
    assert_eq!(built.see(&built.module()), (vec![(Some("hidden".into()), None)], Vec::new()));
    built.sh("truncate -s 200 mini.xz; objcopy --update-section .gnu_debugdata=mini.xz app");
    assert_warns(built.see(&built.module()), None, "Stripped");
}

#[test]
fn a_debug_link_is_followed_only_to_the_same_build() {
    for flags in ["", "-Wl,--build-id=none"] {
        let built = Built::new(flags);
        built.split();
        assert_eq!(built.see(&built.module()), built.everything());
        built.sh("mkdir .debug; mv app.dbg .debug; mkfifo app.dbg");
        assert_eq!(built.see(&built.module()), built.everything());
        assert_eq!(built.see(&built.contained()), built.everything());
        built.sh(&format!("cc -g -O0 {flags} app.c -o .debug/app.dbg"));
        let (frames, mut warnings) = built.see(&built.module());
        assert!(warnings.pop().is_some_and(|last| matches!(last, heaptrace_profile::Note::Stripped(_))));
        assert_warns((frames, warnings), None, "WrongDebugFile");
    }
}

#[test]
fn a_file_with_its_own_debug_information_needs_no_link() {
    let built = Built::new("");
    built.sh("echo other > app.dbg; objcopy --add-gnu-debuglink=app.dbg app; rm app.dbg; mkfifo app.dbg");
    assert_eq!(built.see(&built.module()), built.everything());
}

#[test]
fn links_in_a_container_stay_inside_it() {
    let built = Built::new("");
    let by_id = built.build_id_path();
    built.sh(&format!(
        "objcopy --only-keep-debug --compress-debug-sections app real; strip app; ln -s /real {by_id}"
    ));
    assert_eq!(built.see(&built.contained()), built.everything());
    built.sh(&format!("ln -sf $PWD/real {by_id}"));
    assert_warns(built.see(&built.contained()), None, "Stripped");
}

#[test]
fn a_dwz_file_is_found_in_a_container_and_missed_aloud() {
    for link in ["-M /usr/shared.dwz", "-r"] {
        let built = Built::new("");
        let by_id = built.build_id_path();
        built.sh(&format!(
            "cp app twin; dwz -m usr/shared.dwz {link} app twin; readelf -S app | grep -q debugalt"
        ));
        built.sh(&format!("objcopy --only-keep-debug app real; strip app; ln -s /real {by_id}"));
        assert_eq!(built.see(&built.contained()), built.everything());
        built.sh("cp twin usr/shared.dwz");
        assert_warns(built.see(&built.contained()), Some("hidden"), "shared.dwz is missing");
    }
}

#[test]
fn a_split_dwarf_package_gives_the_inlined_frames() {
    let built = Built::new("-gsplit-dwarf -gdwarf-4");
    built.sh("dwp -e app -o app.dwp; rm *.dwo");
    assert_eq!(built.see(&built.contained()), built.everything());
}

#[test]
fn a_dwo_file_is_used_only_for_its_own_build() {
    for flags in ["-gsplit-dwarf -gdwarf-4", "-gsplit-dwarf -gdwarf-5", "-gsplit-dwarf -gz"] {
        let built = Built::new(flags);
        assert_eq!(built.see(&built.module()), built.everything());
        assert_eq!(built.see(&built.contained()), built.everything());
        built.sh(&format!("mv app old; cc -g -O2 -Dinner=impostor {flags} app.c -o app; mv old app"));
        let (frames, warnings) = built.see(&built.module());
        assert_eq!(frames, [(Some("hidden".into()), Some(built.lines[0]))]);
        assert!(
            matches!(warnings[..], [heaptrace_profile::Note::SplitDebugInfoMissing { .. }]),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_damaged_dwo_file_never_costs_the_function_its_name() {
    let built = Built::new("-gsplit-dwarf");
    let path = built.path(built.sh("ls *.dwo").trim());
    let (intact, module) = (fs::read(&path).unwrap(), built.module());
    for at in (0..intact.len()).step_by(13) {
        let mut damaged = intact.clone();
        damaged[at] ^= heaptrace_common::mix(1, at as u64) as u8 | 1;
        fs::write(&path, damaged).unwrap();
        assert_eq!(built.see(&module).0.pop().unwrap().0.as_deref(), Some("hidden"), "{at}");
    }
}

#[test]
fn damaged_debug_information_leaves_the_symbol_table() {
    for (flags, section) in
        [("", ".debug_info"), ("", ".debug_abbrev"), ("", ".debug_line"), ("-gz", ".debug_info")]
    {
        let built = Built::new(flags);
        let bytes = fs::read(built.path("app")).unwrap();
        let elf = object::File::parse(&*bytes).unwrap();
        let (start, size) = elf.section_by_name(section).unwrap().file_range().unwrap();
        let file = File::options().write(true).open(built.path("app")).unwrap();
        file.write_all_at(&vec![0xfe; size as usize - 24], start + 24).unwrap();
        assert_warns(built.see(&built.module()), Some("hidden"), "DebugInfoUnusable");
    }
}

#[test]
fn an_overwritten_file_gives_no_new_names() {
    let built = Built::new("");
    let by_id = built.build_id_path();
    let (module, mut symbolizer) = (built.contained(), Symbolizer::default());
    let before = symbolizer.resolve(&[built.at(&module, 0)]);
    built.sh("cp app old; cc -g -O2 -Dhidden=impostor app.c -o new; cat new > app");
    assert_eq!(symbolizer.resolve(&[built.at(&module, 0)]), before);
    assert_warns(built.see(&module), None, "Overwritten");
    built.sh(&format!("mv old {by_id}"));
    assert_eq!(built.see(&module), built.everything());
}

#[test]
fn a_very_long_name_is_read_whole() {
    let name = "long".repeat(2000);
    let built = Built::new(&format!("-Dhidden={name}"));
    built.sh("strip -g app");
    assert_eq!(built.see(&built.module()).0, [(Some(name), None)]);
}

#[test]
fn answers_go_with_their_module() {
    let built = Built::new("");
    let mut symbolizer = Symbolizer::default();
    symbolizer.resolve(&[built.at(&built.module(), 0)]);
    assert_eq!(symbolizer.files.len(), 1);
    let vdso = Location { address: 5, code: Code::Unreadable { path: Path::new("[vdso]").into() } };
    assert_eq!(symbolizer.resolve(&[vdso])[0][0].module.as_deref(), Some("[vdso]"));
    assert!(symbolizer.files.is_empty());
}
