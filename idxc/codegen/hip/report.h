// ---- Errors ----

// Every later call on this GPU fails, so no result can be read. The host sees earlier stores first.
IDX_INLINE void idx_stop_device() {
#ifdef __CUDACC__
    asm volatile("membar.sys; trap;");
#else
    IDX_TRAP();
#endif
}

// Tells the host, which owns the page, with plain stores. On AMD's GPUs a later kernel stops the
// device, once the host has had time to print this.
IDX_INLINE void idx_report(i64 page, i64 site, i64 value, i64 bound) {
    i64* errors = (i64*)page;
    idx_write(errors + site, value);
    idx_write(errors + site + 1, bound + 1);
    idx_write(errors, (i64)1);
    if (IDX_STOPS_AT_ONCE) idx_stop_device();
}
