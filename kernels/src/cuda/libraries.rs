//! Finds NVIDIA's libraries at run time. cudarc panics on one that is missing, so each is looked for first.

use std::env;
use std::path::{Path, PathBuf};

use cudarc::{cublas, driver, nvrtc};

pub(super) fn has_driver() -> bool {
    // SAFETY: loading a library runs its initialisers, and NVIDIA's are trusted.
    unsafe { driver::sys::is_culib_present() }
}

/// NVRTC opens its second library by name alone, so that must be loaded from the same folder.
pub(super) fn has_nvrtc() -> bool {
    find(nvrtc::sys::is_culib_present, ["libnvrtc-builtins.so.", "libnvrtc.so."])
}

pub(super) fn has_cublas() -> bool {
    find(cublas::sys::is_culib_present, ["libcublasLt.so.", "libcublas.so."])
}

/// cudarc asks the loader by name. That also finds a library that has been loaded by its path.
fn find(is_present: unsafe fn() -> bool, prefixes: [&str; 2]) -> bool {
    // SAFETY: as for the driver.
    let is_present = || unsafe { is_present() };
    let load_from = |folder: &Path| {
        prefixes.iter().all(|prefix| {
            // SAFETY: as for the driver.
            let load = |path: PathBuf| unsafe { libloading::Library::new(path) }.ok();
            starting_with(folder, prefix).pop().and_then(load).map(std::mem::forget).is_some()
        })
    };
    is_present() || folders().iter().any(|folder| load_from(folder) && is_present())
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
            folders
                .extend(packages.map(|it| python.join(format!("site-packages/nvidia/{it}/lib"))));
        }
    }
    folders
}

fn starting_with(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths = Vec::from_iter(named.map(|entry| entry.path()));
    paths.sort();
    paths
}
