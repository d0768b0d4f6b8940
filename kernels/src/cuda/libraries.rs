//! Finds NVIDIA's libraries at run time.
//!
//! cudarc takes the first library of a name, and panics if there is none. That suits the driver. Of NVRTC
//! and cuBLAS a machine often has several, some too new for its driver, so those are opened here.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

/// The major versions of CUDA that will do, the latest first.
const MAJORS: [u32; 2] = [13, 12];

pub(super) fn has_driver() -> bool {
    // SAFETY: loading a library runs its initialisers, and NVIDIA's are trusted.
    unsafe { cudarc::driver::sys::is_culib_present() }
}

/// Declares some functions of a library, which stays loaded once they have been found.
macro_rules! functions {
    ($name:ident -> $result:ty { $($function:ident($($argument:ty),*);)* }) => {
        #[derive(Clone, Copy)]
        #[allow(non_snake_case, clippy::type_complexity, reason = "they are NVIDIA's")]
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $name {
            fn of(library: libloading::Library) -> Option<$name> {
                // SAFETY: these are their signatures in every version that is opened, and it is never closed.
                let found = unsafe { $name { $($function: *library.get(stringify!($function)).ok()?,)* } };
                std::mem::forget(library);
                Some(found)
            }
        }
    };
}
pub(super) use functions;

/// Each library of that name, opened only when it is asked for: those that the loader knows, then those in
/// [`folders`]. It opens its `companion` by name alone, so that is first loaded from the same folder.
pub(super) fn each(name: &str, companion: &str, latest: u32) -> impl Iterator<Item = Library> {
    // SAFETY: as for the driver.
    let open = |path: PathBuf| unsafe { Library::new(path) }.ok();
    let majors = move || MAJORS.into_iter().filter(move |&major| major <= latest);
    let by_name =
        majors().map(move |major| format!("{name}.so.{major}")).chain([format!("{name}.so")]);
    let in_folder = move |folder: PathBuf| {
        majors().filter_map(move |major| {
            let companion = starting_with(&folder, &format!("{companion}.so.{major}")).pop()?;
            std::mem::forget(open(companion)?);
            open(folder.join(format!("{name}.so.{major}")))
        })
    };
    by_name
        .filter_map(move |name| open(name.into()))
        .chain(folders().into_iter().flat_map(in_folder))
}

/// The end of a package's name on PyPI, for a driver of that major version.
pub(super) fn package_suffix(driver: u32) -> &'static str {
    if driver == 12 { "-cu12" } else { "" }
}

/// Where a toolkit, conda and pip put them.
fn folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
    let roots = named.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut folders = Vec::new();
    for root in roots.filter(|root| root.is_absolute()).chain(["/usr/local/cuda".into()]) {
        folders.extend([root.join("lib64"), root.join("lib")]);
        for python in starting_with(&root.join("lib"), "python3") {
            let packages = ["cu13", "cuda_nvrtc", "cublas"];
            folders.extend(
                packages.map(|package| python.join(format!("site-packages/nvidia/{package}/lib"))),
            );
        }
    }
    folders
}

fn starting_with(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths = named.map(|entry| entry.path()).collect::<Vec<_>>();
    paths.sort();
    paths
}
