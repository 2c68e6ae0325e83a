// The declarations of release 0.2, which are never edited: programs were compiled with them.

#ifndef UM_H
#define UM_H
#include <stddef.h>
#include <stdint.h>
#define UM_HOST -1
#define UM_ADVISE_READ_MOSTLY 1
#define UM_ADVISE_PREFERRED_LOCATION 2
#define UM_ADVISE_ACCESSED_BY 3
#define UM_ADVISE_PIN 4
#define UM_MAX_RANGES 1048576
#define UM_DEPTH_NONE -1
#define UM_READ 1
#define UM_WRITE 2
#define UM_OVERWRITE 3
typedef struct um_buffer um_buffer;
typedef struct um_lease um_lease;
typedef struct um_manager um_manager;
typedef struct um_view um_view;
typedef int32_t um_status;
typedef struct um_range {
  size_t size;
  struct um_buffer *buffer;
  size_t offset;
  size_t bytes;
  int64_t access;
  void *address;
} um_range;
typedef struct um_options {
  size_t size;
  const char *backend;
  uint64_t budget;
  uint64_t page_size;
  const char *policy;
  const char *prefetch;
  const int *devices;
  size_t device_count;
  uint64_t host_limit;
  uint64_t pinned_limit;
  uint64_t seed;
  const char *record;
  int32_t depth;
  int32_t synchronous;
  const char *spill_dir;
  const char *pack;
} um_options;
typedef struct um_info {
  size_t size;
  const char *backend;
  uint64_t page_size;
  uint64_t host_limit;
  int32_t device_count;
  int32_t exact;
} um_info;
typedef struct um_rows {
  size_t size;
  struct um_buffer *buffer;
  size_t offset;
  size_t row_bytes;
  const int64_t *indices;
  size_t count;
} um_rows;
typedef struct um_stats {
  size_t size;
  uint64_t requests;
  uint64_t faults;
  uint64_t host_faults;
  uint64_t evictions;
  uint64_t prefetches;
  uint64_t prefetches_used;
  uint64_t prefetches_wasted;
  uint64_t in_place_maps;
  uint64_t bytes_to_device;
  uint64_t bytes_to_host;
  uint64_t bytes_between_devices;
  uint64_t resident_bytes;
  uint64_t peak_resident_bytes;
  uint64_t host_bytes;
  uint64_t pinned_bytes;
  uint64_t ignored_hints;
  uint64_t host_wait_ns;
  uint64_t device_wait_ns;
  uint64_t bytes_to_disk;
  uint64_t bytes_from_disk;
  uint64_t packs;
  uint64_t unpacks;
  uint64_t bytes_saved_on_link;
  uint64_t bytes_saved_on_device;
  uint64_t bytes_saved_on_host;
} um_stats;
#define UM_OK 0
#define UM_ERROR_INVALID_INPUT 1
#define UM_ERROR_BAD_HANDLE 2
#define UM_ERROR_OUT_OF_BOUNDS 3
#define UM_ERROR_CONFLICT 4
#define UM_ERROR_READ_ONLY 5
#define UM_ERROR_OUT_OF_DEVICE_MEMORY 6
#define UM_ERROR_OUT_OF_HOST_MEMORY 7
#define UM_ERROR_UNAVAILABLE 8
#define UM_ERROR_UNSUPPORTED 9
#define UM_ERROR_DRIVER 10
#define UM_ERROR_DEVICE_LOST 11
#define UM_ERROR_IO 12
#define UM_ERROR_INTERNAL 13
#ifdef __cplusplus
extern "C" {
#endif
um_status um_alloc(struct um_manager *manager, size_t bytes, struct um_buffer **buffer);
um_status um_alloc_always_mapped(struct um_manager *manager,
                                 size_t bytes,
                                 int device,
                                 struct um_buffer **buffer);
um_status um_map_file(struct um_manager *manager,
                      const char *path,
                      uint64_t offset,
                      size_t bytes,
                      struct um_buffer **buffer);
um_status um_map_file_writable(struct um_manager *manager,
                               const char *path,
                               uint64_t offset,
                               size_t bytes,
                               struct um_buffer **buffer);
um_status um_create_file(struct um_manager *manager,
                         const char *path,
                         size_t bytes,
                         struct um_buffer **buffer);
um_status um_free(struct um_buffer *buffer);
um_status um_buffer_size(struct um_buffer *buffer, size_t *bytes);
um_status um_device_address(struct um_buffer *buffer, int device, void **address);
um_status um_unified_address(struct um_buffer *buffer, void **address);
um_status um_find(const void *address, struct um_buffer **buffer, size_t *offset);
um_status um_prefetch(struct um_buffer *buffer, size_t offset, size_t bytes, int location);
um_status um_evict(struct um_buffer *buffer, size_t offset, size_t bytes);
um_status um_flush(struct um_buffer *buffer, size_t offset, size_t bytes);
um_status um_discard(struct um_buffer *buffer, size_t offset, size_t bytes);
um_status um_advise(struct um_buffer *buffer,
                    size_t offset,
                    size_t bytes,
                    int advice,
                    int location);
um_status um_unadvise(struct um_buffer *buffer,
                      size_t offset,
                      size_t bytes,
                      int advice,
                      int location);
void *um_torch_alloc(size_t size, int device, void *_stream);
void um_torch_free(void *address, size_t _size, int _device, void *_stream);
void *um_cupy_alloc(void *_param, size_t size, int device);
void um_cupy_free(void *_param, void *address, int _device);
um_status um_lease_begin(struct um_range *ranges,
                         size_t count,
                         int device,
                         void *stream,
                         struct um_lease **lease);
um_status um_lease_end(struct um_lease *lease);
um_status um_copy(struct um_buffer *to,
                  size_t to_offset,
                  struct um_buffer *from,
                  size_t from_offset,
                  size_t bytes,
                  int device,
                  void *stream);
const char *um_version(void);
um_status um_manager_create(const struct um_options *options, struct um_manager **manager);
um_status um_manager_destroy(struct um_manager *manager);
um_status um_manager_info(struct um_manager *manager, struct um_info *info);
um_status um_get_budget(struct um_manager *manager, int device, uint64_t *bytes);
um_status um_set_budget(struct um_manager *manager, int device, uint64_t bytes);
um_status um_synchronize(struct um_manager *manager);
um_status um_finish_recording(struct um_manager *manager);
um_status um_set_hook_manager(struct um_manager *manager);
um_status um_lease_rows(const struct um_rows *rows,
                        int access,
                        int device,
                        void *stream,
                        struct um_lease **lease,
                        void **address);
um_status um_gather(const struct um_rows *rows,
                    void *to,
                    int device,
                    void *stream);
um_status um_read_rows(const struct um_rows *rows, void *to);
um_status um_manager_stats(struct um_manager *manager, struct um_stats *stats);
um_status um_buffer_stats(struct um_buffer *buffer, struct um_stats *stats);
const char *um_last_error(void);
um_status um_view_begin(struct um_buffer *buffer,
                        size_t offset,
                        size_t bytes,
                        int access,
                        struct um_view **view,
                        void **data);
um_status um_view_end(struct um_view *view);
um_status um_read(struct um_buffer *buffer, size_t offset, size_t bytes, void *to);
um_status um_write(struct um_buffer *buffer, size_t offset, size_t bytes, const void *from);
#ifdef __cplusplus
}
#endif
#endif
