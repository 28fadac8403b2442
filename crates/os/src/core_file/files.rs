//! Finds the executable and the libraries that a core names, and proves that they are the same builds.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::elf::headers::Image;

/// Where to look for files that have moved since the core was written.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// The executable.
    pub exe: Option<PathBuf>,
    /// A copy of the process's root directory, or just a directory that holds its libraries.
    pub sysroot: Option<PathBuf>,
}

impl Search {
    /// Opens the first candidate for `path` that is the build `wanted`, or says why there is none.
    pub(super) fn find(&self, path: &Path, is_exe: bool, wanted: Option<&Image>) -> Result<File, String> {
        let mut candidates = Vec::new();
        if let (Some(exe), true) = (&self.exe, is_exe) {
            candidates.push(exe.clone());
        } else {
            if let Some(root) = &self.sysroot {
                candidates.push(root.join(path.strip_prefix("/").unwrap_or(path)));
                let name = path.file_name().unwrap_or_default();
                candidates.extend([root.join("lib").join(name), root.join(name)]);
            }
            candidates.push(path.into());
        }
        let mut problem = None;
        for candidate in candidates {
            match (open_image(&candidate), wanted) {
                (Ok((_, found)), Some(wanted)) if !found.same_build(wanted) => {
                    let (found, wanted) = (build_id(&found), build_id(wanted));
                    let name = candidate.display();
                    problem
                        .get_or_insert(format!("{name} is another build (build id {found}, not {wanted})"));
                }
                (Ok((file, _)), _) => return Ok(file),
                (Err(error), _) if error.kind() == std::io::ErrorKind::NotFound => {}
                (Err(error), _) => _ = problem.get_or_insert(format!("{}: {error}", candidate.display())),
            }
        }
        let problem = problem.unwrap_or_else(|| format!("{} is not on this machine", path.display()));
        let flag = if is_exe { "--exe FILE" } else { "--sysroot DIR" };
        Err(format!("{problem}, so no names come from it; give the right file with {flag}"))
    }
}

pub(super) fn open_image(path: &Path) -> std::io::Result<(File, Image)> {
    // The path comes from the core. Opening a FIFO would block, and opening a device may act on it.
    // The files of /proc can block too, and have no size.
    let stat = path.metadata()?;
    if !stat.is_file() || stat.len() == 0 {
        return Err(std::io::Error::other("not a regular file with contents"));
    }
    let file = File::open(path)?;
    let mut head = Vec::new();
    (&file).take(Image::HEAD as u64).read_to_end(&mut head)?;
    let image = Image::parse(&head).ok_or_else(|| std::io::Error::other("not an ELF file"))?;
    Ok((file, image))
}

fn build_id(image: &Image) -> String {
    image.build_id.as_ref().map_or("none".into(), |id| id.iter().map(|byte| format!("{byte:02x}")).collect())
}
