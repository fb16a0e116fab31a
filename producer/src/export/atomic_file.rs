//! Atomic file replacement: a temporary file is written in the target's directory, and then renamed.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use chunkline_core::crash::crash_point;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use tempfile::NamedTempFile;

/// A temporary file is named `.chunkline-RUN.EPOCH.RANDOM.part`.
const TEMP_FILE_PREFIX: &str = ".chunkline-";
const TEMP_FILE_SUFFIX: &str = ".part";

/// Linux's limit on symbolic links in path resolution.
const MAX_SYMLINKS: usize = 40;

/// A temporary file that is removed on drop, and stays locked while its producer is alive.
pub struct AtomicFile {
    file: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    pub(super) fn create(path: &Path, execution: &StepExecutionId) -> io::Result<Self> {
        let path = resolve_symlinks(path)?;
        let directory = get_parent_directory(&path);
        fs::create_dir_all(directory)?;
        remove_abandoned_files(directory, execution)?;

        let replaced_metadata = fs::metadata(&path).ok();
        let file = loop {
            let file = tempfile::Builder::new()
                .prefix(&format!("{TEMP_FILE_PREFIX}{}.{}.", execution.run, execution.epoch))
                .suffix(TEMP_FILE_SUFFIX)
                .permissions(Permissions::from_mode(if replaced_metadata.is_some() {
                    0o600
                } else {
                    0o666
                }))
                .tempfile_in(directory)?;
            // An error is ignored: if the file system has no locks, `try_lock` in `remove_abandoned_files` also fails,
            // so this file is not removed as unlocked.
            let _ = file.as_file().lock();
            // Another export may have removed the file as abandoned before it was locked. If so, create another.
            if file.path().try_exists()? {
                break file;
            }
        };
        if let Some(replaced_metadata) = replaced_metadata {
            // The replaced file's group permissions must not be granted to another group.
            let is_group_preserved = fchown(&file, None, Some(replaced_metadata.gid())).is_ok();
            let mode = replaced_metadata.mode() & if is_group_preserved { 0o777 } else { 0o707 };
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(Self { file, path })
    }

    pub(super) fn try_clone_file(&self) -> io::Result<File> {
        self.file.as_file().try_clone()
    }

    pub(super) fn directory(&self) -> &Path {
        get_parent_directory(&self.path)
    }

    /// Renames the temporary file to its final path, and syncs the directory.
    pub fn persist(self) -> Result<()> {
        let Self { file, path } = self;
        crash_point("before-rename");
        file.persist(&path).map_err(|error| super::build_write_error(&path, error))?;
        crash_point("after-rename");
        let sync_result =
            File::open(get_parent_directory(&path)).and_then(|directory| directory.sync_all());
        sync_result.map_err(|error| super::build_write_error(&path, error))
    }
}

/// Checks that a file can be created at `path`, without leaving one.
pub(super) fn check_writable(path: &Path) -> io::Result<()> {
    if path.exists() && !path.is_file() {
        return Err(io::Error::other("the path exists and is not a regular file"));
    }
    let path = resolve_symlinks(path)?;
    let nearest_directory =
        get_parent_directory(&path).ancestors().find(|directory| directory.exists());
    let nearest_directory = nearest_directory.ok_or(io::ErrorKind::NotFound)?;
    // The parent directory must be readable, to list abandoned files and to sync it.
    if nearest_directory == get_parent_directory(&path) {
        fs::read_dir(nearest_directory)?;
    }
    tempfile::tempfile_in(nearest_directory).map(drop)
}

/// Follows symbolic links, including a dangling one, so that the link is preserved and its target is written.
fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    let follow_link =
        |link: &PathBuf| Some(get_parent_directory(link).join(link.read_link().ok()?));
    let link_chain = std::iter::successors(Some(path.to_owned()), follow_link).take(MAX_SYMLINKS);
    let target = link_chain.last().filter(|target| !target.is_symlink());
    target.ok_or_else(|| io::Error::other("too many levels of symbolic links"))
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Removes the temporary files of crashed producers, and those of this run's earlier epochs. A superseded producer that
/// stalled just before its rename then has no file, so it cannot overwrite the newer one.
fn remove_abandoned_files(directory: &Path, execution: &StepExecutionId) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        let Some((run, epoch)) = name.to_str().and_then(parse_temp_file_name) else { continue };
        let is_superseded = run == execution.run && epoch < execution.epoch;
        let abandoned_file = File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok());
        if is_superseded || abandoned_file.is_some() {
            // The file may already be removed, or belong to another user.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// Returns the run id and the epoch in a temporary file's name.
fn parse_temp_file_name(name: &str) -> Option<(&str, i64)> {
    let (execution, _random) =
        name.strip_circumfix(TEMP_FILE_PREFIX, TEMP_FILE_SUFFIX)?.rsplit_once('.')?;
    let (run, epoch) = execution.rsplit_once('.')?;
    Some((run, epoch.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn create_test_file(path: &Path, run: &str, epoch: i64) -> AtomicFile {
        let atomic_file =
            AtomicFile::create(path, &StepExecutionId { run: run.into(), step: 1, epoch }).unwrap();
        write!(atomic_file.try_clone_file().unwrap(), "{run} {epoch}").unwrap();
        atomic_file
    }

    #[test]
    fn a_superseded_producer_cannot_persist_and_other_runs_can() {
        let directory = tempfile::tempdir().unwrap();
        let [path, sibling] = ["out.csv", "sibling.csv"].map(|name| directory.path().join(name));
        let (superseded_file, other_run_file) =
            (create_test_file(&path, "a.b-1", 1), create_test_file(&sibling, "c-1", 1));
        let current_file = create_test_file(&path, "a.b-1", 3);
        drop(create_test_file(&path, "a.b-1", 2));
        current_file.persist().unwrap();
        assert!(superseded_file.persist().is_err());
        other_run_file.persist().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "a.b-1 3");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
    }

    #[test]
    fn a_new_file_has_default_permissions_and_a_replaced_one_keeps_its_own() {
        let directory = tempfile::tempdir().unwrap();
        let [path, reference, link] =
            ["new/out", "reference", "link"].map(|name| directory.path().join(name));
        let get_mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
        fs::write(&reference, "").unwrap();
        create_test_file(&path, "a", 1).persist().unwrap();
        assert_eq!(get_mode(&path), get_mode(&reference));

        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        create_test_file(&link, "b", 1).persist().unwrap();
        assert_eq!((get_mode(&path), &*fs::read_to_string(&path).unwrap()), (0o640, "b 1"));
    }

    #[test]
    fn a_dangling_symlink_is_preserved() {
        let directory = tempfile::tempdir().unwrap();
        let [link, cycle] = ["link", "cycle"].map(|name| directory.path().join(name));
        std::os::unix::fs::symlink("new/out", &link).unwrap();
        check_writable(&link).unwrap();
        create_test_file(&link, "a", 1).persist().unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(directory.path().join("new/out")).unwrap(), "a 1");

        std::os::unix::fs::symlink("cycle", &cycle).unwrap();
        assert!(check_writable(&cycle).unwrap_err().to_string().contains("symbolic links"));
    }
}
