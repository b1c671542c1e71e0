/* SPDX-License-Identifier: Apache-2.0 */
/* Versions of the interface. Define MRC_API_VER_USED first to build against an older one. */
#ifndef MRC_NIC_API_VER_H
#define MRC_NIC_API_VER_H

#define MRC_API_VER_MAJOR_OFFSET 24
#define MRC_API_VER_MINOR_OFFSET 16
#define MRC_API_VER_SUBMINOR_OFFSET 0
#define MRC_API_VER(x, y, z)                                                                       \
    ((x) << MRC_API_VER_MAJOR_OFFSET | (y) << MRC_API_VER_MINOR_OFFSET |                           \
     (z) << MRC_API_VER_SUBMINOR_OFFSET)

#define MRC_API_VER_LATEST MRC_API_VER(255u, 255u, 65535u)
#define MRC_API_CURRENT_VERSION MRC_API_VER(1, 0, 1)
#define MRC_API_LAST_SUPPORTED_VERSION MRC_API_VER(0, 0, 0)
#define MRC_VENDOR_API_CURRENT_VERSION MRC_API_VER(1, 0, 0)
#define MRC_VENDOR_API_LAST_SUPPORTED_VERSION MRC_API_VER(0, 0, 0)

#if !defined(MRC_API_VER_USED) || MRC_API_VER_USED == MRC_API_VER_LATEST
#undef MRC_API_VER_USED
#define MRC_API_VER_USED MRC_API_CURRENT_VERSION
#endif

#if !defined(MRC_VENDOR_API_VER_USED) || MRC_VENDOR_API_VER_USED == MRC_API_VER_LATEST
#undef MRC_VENDOR_API_VER_USED
#define MRC_VENDOR_API_VER_USED MRC_VENDOR_API_CURRENT_VERSION
#endif

#if MRC_API_VER_USED > MRC_API_CURRENT_VERSION ||                                                  \
    MRC_VENDOR_API_VER_USED > MRC_VENDOR_API_CURRENT_VERSION
#error "this program asks for a newer interface than these headers have"
#endif

#endif
