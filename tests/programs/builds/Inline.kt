import java.nio.ByteBuffer

val kept = ArrayList<ByteBuffer>()

fun main() {
    println("ready")
    readLine()
    for (n in 0 until 100) {
        kept.add(buffer(70_001)) // calls
    }
    println("done")
    readLine()
}
