//! The pools that the callers of [`crate::Database::connect`] share, one for each server URL.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};

use crate::pool::Pool;
use crate::{Access, Database, DatabaseUrl};

/// The Tokio runtime, the access mode and a hash of the URL's options. The runtime is included because a socket works
/// only in the runtime that opened it.
type PoolKey = (runtime::Id, Access, u128);

static POOLS: Mutex<Vec<(PoolKey, Weak<Pool>)>> = Mutex::new(Vec::new());

/// Returns the open pool for `url` and `access`, or a new one. Pools of file databases are not shared: a file has no
/// connection limit, and a shared pool would keep using a file that has been replaced.
pub(crate) fn get_or_create_pool(url: &DatabaseUrl, access: Access) -> Arc<Pool> {
    let create_pool = || Pool::new(url, access, Database::POOL_SIZE);
    let Some(server) = url.server() else { return create_pool() };
    let key = (Handle::current().id(), access, server.hash_options());
    let mut pools = POOLS.lock();
    pools.retain(|(_, pool)| pool.strong_count() > 0);
    let matching_pools = pools.iter().filter(|(other, _)| *other == key);
    if let Some(pool) =
        matching_pools.filter_map(|(_, pool)| pool.upgrade()).find(|pool| pool.add_owner())
    {
        return pool;
    }
    let pool = create_pool();
    pools.push((key, Arc::downgrade(&pool)));
    pool
}

/// Closes the idle sessions of every shared pool, since any may count against the limit that a server has reached.
pub(crate) fn close_idle_sessions() {
    POOLS
        .lock()
        .iter()
        .filter_map(|(_, pool)| pool.upgrade())
        .for_each(|pool| pool.close_idle_sessions());
}
